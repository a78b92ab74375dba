//! The lengths of the gradient tensors of the models that benchmarks use.

pub fn resnet50() -> Vec<usize> {
    let convolution =
        |inputs, outputs, side: usize| [inputs * outputs * side * side, outputs, outputs];
    let mut lengths = convolution(3, 64, 7).to_vec();
    let mut inputs = 64;
    for (width, blocks) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
        for block in 0..blocks {
            lengths.extend(convolution(inputs, width, 1));
            lengths.extend(convolution(width, width, 3));
            lengths.extend(convolution(width, 4 * width, 1));
            if block == 0 {
                lengths.extend(convolution(inputs, 4 * width, 1));
            }
            inputs = 4 * width;
        }
    }
    lengths.extend([inputs * 1000, 1000]);
    assert_eq!((lengths.len(), lengths.iter().sum()), (161, 25_557_032));
    lengths
}

pub fn gpt2() -> Vec<usize> {
    const D: usize = 768;
    let attention = [D, D, 3 * D * D, 3 * D, D * D, D];
    let perceptron = [D, D, 4 * D * D, 4 * D, 4 * D * D, D];
    let lengths =
        [vec![50_257 * D, 1024 * D], [attention, perceptron].concat().repeat(12), vec![D, D]]
            .concat();
    assert_eq!((lengths.len(), lengths.iter().sum()), (148, 124_439_808));
    lengths
}

/// 2,000 tensors of 1 to 512 elements.
pub fn tiny() -> Vec<usize> {
    (0..2000).map(|tensor| tensor * 197 % 512 + 1).collect()
}

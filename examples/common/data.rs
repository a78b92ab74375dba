//! Two image datasets of ten classes.
//!
//! - Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak, from the UCI Machine
//!   Learning Repository. The smartcore crate ships 1,797 of its images.
//! - Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research.

use std::io::Read;
use std::path::Path;
use std::{fs, io};

use flate2::read::GzDecoder;

use super::Result;

pub const CLASSES: usize = 10;

/// Images with pixels between 0 and 1, and their labels.
pub struct Dataset {
    pub features: usize,
    pixels: Vec<f32>,
    labels: Vec<u8>,
}

impl Dataset {
    /// All the handwritten digits, 8 by 8.
    pub fn digits() -> Self {
        let digits = smartcore::dataset::digits::load_dataset();
        Self {
            features: digits.num_features,
            pixels: digits.data.iter().map(|pixel| pixel / 16.0).collect(),
            labels: digits.target.iter().map(|&label| label as u8).collect(),
        }
    }

    /// The training and test sets in `directory`, as Fashion-MNIST names them, gzipped or not.
    pub fn fashion_mnist(directory: &Path) -> Result<(Self, Self)> {
        let load = |set: &str| -> Result<Self> {
            let (shape, pixels) = read_idx(directory, &format!("{set}-images-idx3-ubyte"), 3)?;
            let (_, labels) = read_idx(directory, &format!("{set}-labels-idx1-ubyte"), 1)?;
            if labels.len() != shape[0] || labels.iter().any(|&label| usize::from(label) >= CLASSES)
            {
                return Err(
                    format!("the {set} set needs one label from 0 to 9 for each image").into()
                );
            }
            let pixels = pixels.iter().map(|&pixel| f32::from(pixel) / 255.0).collect();
            Ok(Self { features: shape[1] * shape[2], pixels, labels })
        };
        let (train, test) = (load("train")?, load("t10k")?);
        if train.features != test.features {
            return Err("the training and test images differ in size".into());
        }
        Ok((train, test))
    }

    /// Holds out one row in every `folds`, starting at row `fold`. Gives the rest, then those.
    pub fn split(&self, fold: usize, folds: usize) -> (Self, Self) {
        let select = |held_out| {
            let rows = (0..self.len()).filter(move |row| (row % folds == fold) == held_out);
            Self {
                features: self.features,
                pixels: rows.clone().flat_map(|row| self.image(row)).copied().collect(),
                labels: rows.map(|row| self.labels[row]).collect(),
            }
        };
        (select(false), select(true))
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn image(&self, row: usize) -> &[f32] {
        &self.pixels[row * self.features..][..self.features]
    }

    pub fn label(&self, row: usize) -> usize {
        self.labels[row].into()
    }
}

/// The shape and bytes of an IDX file: a magic number, big-endian extents, then the data.
fn read_idx(directory: &Path, name: &str, dimensions: usize) -> Result<(Vec<usize>, Vec<u8>)> {
    let plain = directory.join(name);
    let path = if plain.is_file() { plain } else { directory.join(format!("{name}.gz")) };
    let read = || -> io::Result<_> {
        let bytes = fs::read(&path)?;
        if !bytes.starts_with(&[0x1f, 0x8b]) {
            return Ok(bytes);
        }
        let mut inflated = Vec::new();
        GzDecoder::new(&bytes[..]).read_to_end(&mut inflated)?;
        Ok(inflated)
    };
    let bytes = read().map_err(|error| format!("could not read {}: {error}", path.display()))?;
    let parse = || {
        let rest = bytes.strip_prefix(&[0, 0, 8, dimensions as u8])?;
        let (extents, data) = rest.split_at_checked(4 * dimensions)?;
        let shape: Vec<_> =
            extents.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word) as usize).collect();
        let len = shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent))?;
        (len > 0 && len == data.len()).then(|| (shape, data.to_vec()))
    };
    Ok(parse().ok_or_else(|| format!("{} is not a whole IDX file", path.display()))?)
}

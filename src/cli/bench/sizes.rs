//! Message sizes: as users type them, and as counts of elements.

/// Reads `512`, `64K`, `1.5 MiB` or `1GB`. The units are powers of 1024, as in nccl-tests.
pub(super) fn parse(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let (Ok(number @ 0.0..), Some(shift)) = (number.trim().parse::<f64>(), shift) else {
        return Err("a size is a number of bytes, such as 512, 64K, 25M or 1G".to_owned());
    };
    let bytes = number * f64::from(1 << shift);
    if bytes > (1_u64 << 40) as f64 {
        return Err("the largest size is 1024G".to_owned());
    }
    Ok(bytes as usize)
}

/// `least`, `least * factor` and so on, ending with `most` itself.
pub(super) fn range(least: usize, most: usize, factor: usize) -> Vec<usize> {
    let next = |&size: &usize| (size < most).then(|| size.saturating_mul(factor).clamp(1, most));
    std::iter::successors(Some(least), next).collect()
}

/// The counts for buffers of `sizes` bytes, when each count adds `unit` bytes, in ascending order.
/// With `odd`, an odd count lies midway between each pair, on a logarithmic scale.
pub(super) fn counts(sizes: &[usize], unit: usize, odd: bool) -> Vec<usize> {
    if unit == 0 {
        return vec![0];
    }
    let mut counts: Vec<_> = sizes.iter().map(|&size| (size / unit).max(size.min(1))).collect();
    counts.sort_unstable();
    if odd {
        let between = counts.windows(2).filter(|pair| pair[1] > pair[0] + 1);
        let midway = |pair: &[usize]| (pair[0] as f64 * pair[1] as f64).sqrt() as usize | 1;
        counts.extend(between.map(midway).collect::<Vec<_>>());
        counts.sort_unstable();
    }
    counts.dedup();
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [("0", 0), ("8B", 8), (" 64k ", 65536), ("1.5 MiB", 3 << 19)] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
        for text in ["", "-8", "K", "8X", "1e3", "nan", "inf", "2000G", "8 é"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_range_holds_both_of_its_ends() {
        assert_eq!(range(8, 100, 4), [8, 32, 100]);
        assert_eq!(range(0, 4, 2), [0, 1, 2, 4]);
        assert_eq!(range(8, 8, usize::MAX), [8]);
    }

    #[test]
    fn odd_counts_lie_between_the_round_ones() {
        assert_eq!(counts(&[8, 64, 512], 4, true), [2, 5, 16, 45, 128]);
    }

    #[test]
    fn only_an_empty_size_gives_an_empty_call() {
        assert_eq!(counts(&[0, 1, 8, 64], 32, false), [0, 1, 2]);
    }
}

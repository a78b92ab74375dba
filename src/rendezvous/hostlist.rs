//! Slurm's host lists, such as `gpu[01-04,09],rack[1-2]n[1-8]`.

/// The first host of `list`, or `None` if any of it is malformed. Nothing is expanded, so a list
/// of any number of hosts costs only its length.
pub(super) fn first_host(list: &str) -> Option<String> {
    let mut hosts = vec![String::new()];
    let mut rest = list;
    while let Some(character) = rest.chars().next() {
        rest = &rest[character.len_utf8()..];
        match character {
            ',' | ' ' => hosts.push(String::new()),
            '[' => {
                let (ranges, after) = rest.split_once(']')?;
                let starts: Option<Vec<_>> = ranges.split(',').map(range_start).collect();
                hosts.last_mut()?.push_str(starts?[0]);
                rest = after;
            }
            _ if character.is_ascii_alphanumeric() || "-_.:".contains(character) => {
                hosts.last_mut()?.push(character);
            }
            _ => return None,
        }
    }
    hosts.into_iter().find(|host| !host.is_empty())
}

/// The start of `7` or `007-012`, with its padding.
fn range_start(range: &str) -> Option<&str> {
    let (start, end) = range.split_once('-').unwrap_or((range, range));
    let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
    (number(start)? <= number(end)?).then_some(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_first_host() {
        for (list, host) in [
            ("node7", "node7"),
            ("a-1,b-2", "a-1"),
            ("gpu[007-012,020],cpu3", "gpu007"),
            ("n[5,1-3]", "n5"),
            ("rack[1-2]n[08-16]-ib.example", "rack1n08-ib.example"),
            ("n[0-99999999999]", "n0"),
        ] {
            assert_eq!(first_host(list).as_deref(), Some(host));
        }
    }

    #[test]
    fn refuses_malformed_lists() {
        for list in ["", ",", "n[", "n]", "n[]", "n[3-1]", "n[a]", "n[1,]", "n[[1]]", "a,b[1-", "é"]
        {
            assert_eq!(first_host(list), None, "{list}");
        }
    }
}

//! Headers from the command line and from files. No error repeats a header's text.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};

use http::{HeaderMap, HeaderName, HeaderValue};

const MAX_FILE: u64 = 1 << 20;

pub fn parse(options: &[OsString]) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for (number, option) in (1..).zip(options) {
        let Some(path) = option.to_str().and_then(|option| option.strip_prefix('@')) else {
            add(&mut headers, option.as_encoded_bytes())
                .map_err(|fault| format!("-H number {number}: {fault}"))?;
            continue;
        };
        let text = read(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
        let ending = if text.contains(&b'\n') { b'\n' } else { b'\r' };
        for (number, line) in (1..).zip(text.split(|byte| *byte == ending)) {
            // Files that were joined have a byte-order mark each.
            let line = line
                .strip_prefix("\u{feff}".as_bytes())
                .unwrap_or(line)
                .trim_ascii();
            if !line.is_empty() && !line.starts_with(b"#") {
                add(&mut headers, line)
                    .map_err(|fault| format!("{path:?}, line {number}: {fault}"))?;
            }
        }
    }
    Ok(headers)
}

fn add(headers: &mut HeaderMap, line: &[u8]) -> Result<(), &'static str> {
    let colon = line
        .iter()
        .position(|byte| *byte == b':')
        .ok_or("expected 'Name: value'")?;
    let name =
        HeaderName::from_bytes(line[..colon].trim_ascii()).or(Err("the name is not valid"))?;
    let mut value = HeaderValue::from_bytes(line[colon + 1..].trim_ascii())
        .or(Err("the value has a control character"))?;
    value.set_sensitive(true);
    headers
        .try_append(name, value)
        .map(drop)
        .or(Err("too many headers"))
}

/// The file's bytes, or its text as UTF-8 if it is UTF-16, as PowerShell writes it.
fn read(path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?
        .take(MAX_FILE + 1)
        .read_to_end(&mut bytes)? as u64
        > MAX_FILE
    {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    let (unit, rest): (fn([u8; 2]) -> u16, _) = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => (u16::from_le_bytes, rest),
        [0xfe, 0xff, rest @ ..] => (u16::from_be_bytes, rest),
        _ => return Ok(bytes),
    };
    let (pairs, odd) = rest.as_chunks();
    let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
    let text = text
        .ok()
        .filter(|_| odd.is_empty())
        .ok_or_else(|| io::Error::other("it is not valid UTF-16"))?;
    Ok(text.into_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Pieces of header files in both encodings, and any other byte.
    fn piece() -> impl Strategy<Value = Vec<u8>> {
        let known = [
            &b"a: b"[..],
            b"a\0:\0",
            b"\r",
            b"\n",
            b"#",
            b"\xff\xfe",
            b"\xef\xbb\xbf",
        ];
        prop_oneof![
            4 => prop::sample::select(known.map(<[u8]>::to_vec).to_vec()),
            1 => any::<u8>().prop_map(|byte| vec![byte]),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5_000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_file_gives_an_error_or_sensitive_values_of_one_line(pieces in prop::collection::vec(piece(), 0..8)) {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, pieces.concat()).unwrap();
            let parsed = super::parse(&[format!("@{}", file.path().display()).into()]);
            for value in parsed.unwrap_or_default().values() {
                prop_assert!(value.is_sensitive() && !value.as_bytes().contains(&b'\r'));
            }
        }
    }
}

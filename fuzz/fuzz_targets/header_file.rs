//! The header files of the `fetch` example.

#![no_main]

#[path = "../../examples/fetch/headers.rs"]
mod headers;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    if let Ok(headers) = headers::parse(&[format!("@{}", file.path().display()).into()]) {
        assert!(
            headers
                .values()
                .all(|value| value.is_sensitive() && !value.as_bytes().contains(&b'\r'))
        );
    }
});

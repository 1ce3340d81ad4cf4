//! An HTTP/2 server written frame by frame, for what no well-behaved library sends.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::server::raw;

pub const NO_ERROR: u32 = 0;
pub const REFUSED_STREAM: u32 = 7;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

pub struct Peer<T>(pub T);

impl<T: AsyncRead + AsyncWrite + Unpin> Peer<T> {
    /// Exchanges settings. Ours allow one stream at a time.
    pub async fn accept(mut stream: T) -> std::io::Result<Self> {
        stream.read_exact(&mut [0; 24]).await?;
        stream
            .write_all(
                &[
                    frame(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, 1]),
                    frame(SETTINGS, 1, 0, &[]),
                ]
                .concat(),
            )
            .await?;
        Ok(Self(stream))
    }

    /// Reads until a request has ended, and gives its stream.
    pub async fn request(&mut self) -> std::io::Result<u32> {
        loop {
            let [a, b, c, kind] = self.0.read_u32().await?.to_be_bytes();
            let (flags, stream) = (self.0.read_u8().await?, self.0.read_u32().await?);
            self.0
                .read_exact(&mut vec![0; u32::from_be_bytes([0, a, b, c]) as usize])
                .await?;
            if matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0 {
                return Ok(stream);
            }
        }
    }
}

/// Answers request N of the whole server with `script(N, stream)`, and closes after an empty answer.
pub async fn answering(
    script: impl Fn(usize, u32) -> Vec<Vec<u8>> + Send + Sync + 'static,
) -> String {
    let shared = Arc::new((script, std::sync::atomic::AtomicUsize::new(0)));
    raw(move |_, stream| {
        let shared = shared.clone();
        async move {
            let mut peer = Peer::accept(stream).await?;
            loop {
                let stream = peer.request().await?;
                for bytes in shared.0(
                    shared.1.fetch_add(1, std::sync::atomic::Ordering::SeqCst),
                    stream,
                ) {
                    if bytes.is_empty() {
                        return std::io::Result::Ok(());
                    }
                    peer.0.write_all(&bytes).await?;
                }
            }
        }
    })
    .await
}

pub const CLOSE: Vec<u8> = Vec::new();

pub fn reset(stream: u32, code: u32) -> Vec<u8> {
    frame(RST_STREAM, 0, stream, &code.to_be_bytes())
}

pub fn go_away(last_stream: u32, code: u32) -> Vec<u8> {
    frame(
        GOAWAY,
        0,
        0,
        &[last_stream.to_be_bytes(), code.to_be_bytes()].concat(),
    )
}

/// A whole response with status 200 and these further fields.
pub fn ok(stream: u32, fields: &[(&str, &str)]) -> Vec<u8> {
    let mut block = vec![0x88];
    for (name, value) in fields {
        block.extend(
            [
                &[0, name.len() as u8],
                name.as_bytes(),
                &[value.len() as u8],
                value.as_bytes(),
            ]
            .concat(),
        );
    }
    frame(HEADERS, END_HEADERS | END_STREAM, stream, &block)
}

/// A head with status 200 and the start of a body.
pub fn unfinished(stream: u32) -> Vec<u8> {
    [
        frame(HEADERS, END_HEADERS, stream, &[0x88]),
        frame(DATA, 0, stream, b"half"),
    ]
    .concat()
}

/// DATA on stream 0, which no peer may send.
pub fn illegal() -> Vec<u8> {
    frame(DATA, 0, 0, b"?")
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [
        &(payload.len() as u32).to_be_bytes()[1..],
        &[kind, flags],
        &stream.to_be_bytes(),
        payload,
    ]
    .concat()
}

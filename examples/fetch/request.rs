//! The request that the options describe.

use std::io;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING, USER_AGENT};
use http::{HeaderValue, Method, Request};
use http_body::{Body, Frame};
use http_body_util::StreamBody;
use percent_encoding::percent_decode_str;
use tokio::fs::{self, File};
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;
use tower::BoxError;
use tower_safe_retry::ReplayBody;
use url::{Position, Url};

use super::headers;
use super::options::Options;

pub async fn build(options: &Options) -> Result<Request<ReplayBody>, BoxError> {
    let url = Url::parse(&options.url).map_err(|error| format!("the URL is not valid: {error}"))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err("the URL must start with http:// or https://".into());
    }
    let (method, body) = match (&options.data, &options.upload) {
        (Some(data), _) => (Method::POST, data.as_encoded_bytes().to_vec().into()),
        (_, Some(path)) => (
            Method::PUT,
            upload(path)
                .await
                .map_err(|error| format!("cannot read {path:?}: {error}"))?,
        ),
        _ => (Method::GET, ReplayBody::default()),
    };
    let method = options.method.clone().unwrap_or(method);

    let mut defaults = vec![(
        USER_AGENT,
        HeaderValue::from_static("fetch (tower-safe-retry)"),
    )];
    if options.data.is_some() {
        defaults.push((
            CONTENT_TYPE,
            HeaderValue::from_static("application/x-www-form-urlencoded"),
        ));
    }
    if !url.username().is_empty() || url.password().is_some() {
        let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
        defaults.push((AUTHORIZATION, format!("Basic {encoded}").try_into()?));
    }
    let mut headers = headers::parse(&options.headers)?;
    // hyper states neither an empty length, which some servers insist on, nor a stream in a GET.
    match body.size_hint().exact() {
        Some(length)
            if headers
                .get(CONTENT_LENGTH)
                .is_some_and(|stated| *stated != HeaderValue::from(length)) =>
        {
            return Err("Content-Length is not the length of the body".into());
        }
        Some(0) if matches!(method, Method::POST | Method::PUT | Method::PATCH) => {
            defaults.push((CONTENT_LENGTH, 0.into()))
        }
        None if !headers.contains_key(CONTENT_LENGTH) => {
            defaults.push((TRANSFER_ENCODING, HeaderValue::from_static("chunked")))
        }
        _ => {}
    }
    for (name, value) in defaults {
        headers.try_entry(name)?.or_try_insert(value)?;
    }

    let uri = format!(
        "{}://{}",
        url.scheme(),
        &url[Position::BeforeHost..Position::AfterQuery]
    );
    let mut request = Request::builder().method(method).uri(uri).body(body)?;
    *request.headers_mut() = headers;
    Ok(request)
}

async fn upload(path: &Path) -> io::Result<ReplayBody> {
    if path == Path::new("-") {
        return Ok(ReplayBody::new(frames(tokio::io::stdin())));
    }
    let first = fs::metadata(path).await?;
    if first.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    // A pipe cannot be reopened, and the files of /proc claim to be empty.
    if !first.is_file() || first.len() == 0 && !fs::read(path).await?.is_empty() {
        return Ok(ReplayBody::new(frames(File::open(path).await?)));
    }
    ReplayBody::file(path).await
}

fn frames(
    source: impl AsyncRead + Send + 'static,
) -> impl Body<Error = io::Error> + Send + 'static {
    StreamBody::new(ReaderStream::with_capacity(source, 64 << 10).map_ok(Frame::data))
}

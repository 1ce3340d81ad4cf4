//! The stack: resume or buffer, retry, hyper and rustls.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tower::util::BoxService;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_safe_retry::{
    BufferResponseLayer, BufferedBody, Class, Error, Policy, ReplayBody, ResumeLayer, ResumedBody,
    SafeRetryLayer,
};

use super::log::Log;
use super::options::Options;

const BUFFER_LIMIT: usize = 64 << 20;

pub type ResponseBody = UnsyncBoxBody<Bytes, BoxError>;
type Stack = BoxService<Request<ReplayBody>, Response<ResponseBody>, Error>;

pub fn build(
    options: &Options,
    uri: &Uri,
    is_for_file: bool,
    log: &Log,
) -> Result<Stack, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(options.connect_timeout));
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls(options, uri)?)
        .https_or_http();
    let hyper = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(Duration::from_secs(5))
        .http2_keep_alive_timeout(Duration::from_secs(5))
        .build(connector.enable_all_versions().wrap_connector(tcp));
    let heads = log.clone();
    let hyper = hyper.map_response(move |response| heads.note_head(response));

    let policy = policy(options);
    let retry = SafeRetryLayer::new(log.watch_calls(policy.clone()));
    Ok(if options.resume {
        ServiceBuilder::new()
            .map_response(|response: Response<ResumedBody>| {
                response.map(|body| body.map_err(Into::into).boxed_unsync())
            })
            .layer(ResumeLayer::new(log.watch_breaks(policy)))
            .layer(retry)
            .service(hyper)
            .boxed()
    } else {
        // A file appears only when it is whole, so for it even a stream is worth buffering.
        let buffer = BufferResponseLayer::new(BUFFER_LIMIT);
        let buffer = if is_for_file {
            buffer.when(|_| true)
        } else {
            buffer
        };
        ServiceBuilder::new()
            .map_response(|response: Response<BufferedBody>| response.map(BodyExt::boxed_unsync))
            .layer(retry)
            .layer(buffer)
            .service(hyper)
            .boxed()
    })
}

fn policy(options: &Options) -> Policy {
    let also_good = options.success.clone();
    let policy = options
        .limits
        .policy()
        .retry_unsent(options.retry_unsent)
        .generate_keys(options.generate_key);
    let policy = if options.read_only {
        policy.read_only()
    } else {
        policy
    };
    policy.classifier(move |result| match result.status()? {
        status if status.is_success() || also_good.contains(&status) => Some(Class::Success),
        status if status.as_u16() < 400 => Some(Class::Permanent),
        _ => None,
    })
}

fn tls(options: &Options, uri: &Uri) -> Result<ClientConfig, BoxError> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = &options.cacert {
        let unreadable = |error| format!("cannot read {path:?}: {error}");
        let found =
            CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        if roots
            .add_parsable_certificates(found.map_err(unreadable)?)
            .0
            == 0
        {
            return Err(format!("{path:?} holds no PEM certificate").into());
        }
    }
    if uri.scheme_str() == Some("https") {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    #[allow(
        deprecated,
        reason = "ring has no post-quantum algorithms, but it builds quickly"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let versions =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(versions.with_root_certificates(roots).with_no_client_auth())
}

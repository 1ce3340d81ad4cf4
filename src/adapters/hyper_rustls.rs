//! hyper's client with rustls, one for each endpoint.

use std::sync::Arc;

use http::Uri;
use http_body::Body;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Builder, Client, Error};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use crate::layers::{Dial, PerEndpoint};

/// A hyper client for each endpoint. It connects to the endpoint's address with `tcp`, and checks the
/// certificate against the service's name.
///
/// It offers HTTP/2 and HTTP/1.1, in place of any ALPN protocols in `tls`. Give `tcp` a connect timeout
/// that is shorter than the attempt timeout, since only that one proves that nothing was sent.
pub fn per_endpoint<B: Body<Data: Send> + Send>(
    builder: Builder,
    mut tcp: HttpConnector,
    mut tls: ClientConfig,
) -> PerEndpoint<Client<HttpsConnector<Dial<HttpConnector>>, B>, Error> {
    tcp.enforce_http(false);
    tls.alpn_protocols.clear();
    PerEndpoint::new(move |target| {
        let name: Arc<str> = target.server_name().into();
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls.clone())
            .https_or_http()
            .with_server_name_resolver(move |_: &Uri| ServerName::try_from(name.to_string()))
            .enable_all_versions();
        builder.build(connector.wrap_connector(target.dial(tcp.clone())))
    })
}

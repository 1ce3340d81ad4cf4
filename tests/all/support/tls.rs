//! A certificate authority, and TLS for clients and servers.

use std::sync::Arc;

use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;
use tower_safe_retry::ReplayBody;

use super::server::Protocol;

pub const SERVICE: &str = "orders.shop.test";

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Identity {
    Valid,
    Expired,
    WrongName,
    /// Valid for [`SERVICE`] alone, over HTTP/2 or HTTP/1.1.
    #[cfg(feature = "full")]
    Service,
    DemandsClientCertificate,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for 127.0.0.1 and its key, in PEM.
    #[cfg(feature = "redis")]
    pub fn issue(&self) -> [String; 2] {
        let (params, key) = (
            CertificateParams::new(["127.0.0.1".to_owned()]),
            KeyPair::generate().unwrap(),
        );
        [
            params.unwrap().signed_by(&key, &self.0).unwrap().pem(),
            key.serialize_pem(),
        ]
    }

    pub fn acceptor(&self, identity: Identity) -> TlsAcceptor {
        let name = match identity {
            Identity::WrongName => "other.test",
            #[cfg(feature = "full")]
            Identity::Service => SERVICE,
            _ => "127.0.0.1",
        };
        let (mut params, key) = (
            CertificateParams::new([name.to_owned()]).unwrap(),
            KeyPair::generate().unwrap(),
        );
        if identity == Identity::Expired {
            params.not_after = rcgen::date_time_ymd(2001, 1, 1);
        }
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let builder = if identity == Identity::DemandsClientCertificate {
            builder.with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(self.roots(), provider())
                    .build()
                    .unwrap(),
            )
        } else {
            builder.with_no_client_auth()
        };
        let chain = vec![params.signed_by(&key, &self.0).unwrap().into()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut config = builder.with_single_cert(chain, key).unwrap();
        if name == SERVICE {
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        }
        Arc::new(config).into()
    }

    pub fn client_config(&self) -> ClientConfig {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        builder
            .unwrap()
            .with_root_certificates(self.roots())
            .with_no_client_auth()
    }

    pub fn client(&self, protocol: Protocol) -> Client<HttpsConnector<HttpConnector>, ReplayBody> {
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(self.client_config())
            .https_only()
            .enable_http1()
            .build();
        Client::builder(TokioExecutor::new())
            .http2_only(protocol == Protocol::Http2)
            .build(connector)
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        roots.into()
    }
}

pub fn secure(url: String) -> String {
    url.replacen("http", "https", 1)
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum algorithms, but it builds quickly"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

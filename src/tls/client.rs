//! Whom a client trusts, and what it shows.

use std::{env, fs, path::PathBuf, sync::Arc};

use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme, WantsVerifier,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::{identity, mismatch, provider, trust};
use crate::{api::Error, config::TlsConfig};

#[derive(Clone, Debug, Default)]
pub struct ClientTls {
    ca_file: Option<PathBuf>,
    ca_dir: Option<PathBuf>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    server_name: Option<String>,
    skip_verify: bool,
}

impl ClientTls {
    /// What the file gives, and otherwise what the `nomad` CLI's variables do.
    pub fn from_env(file: &TlsConfig) -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |given: &str, name| {
            Some(given.to_owned()).filter(|path| !path.is_empty()).or(variable(name)).map(PathBuf::from)
        };
        Self {
            ca_file: path(&file.ca_file, "NOMAD_CACERT"),
            ca_dir: path("", "NOMAD_CAPATH"),
            cert: path(&file.cert_file, "NOMAD_CLIENT_CERT"),
            key: path(&file.key_file, "NOMAD_CLIENT_KEY"),
            server_name: variable("NOMAD_TLS_SERVER_NAME"),
            skip_verify: variable("NOMAD_SKIP_VERIFY")
                .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "t" | "true")),
        }
    }

    fn roots(&self) -> Result<RootCertStore, Error> {
        let mut roots = RootCertStore::empty();
        match (&self.ca_file, &self.ca_dir) {
            (Some(file), _) => trust(&mut roots, file)?,
            (None, Some(dir)) => {
                let entries = fs::read_dir(dir)
                    .map_err(|error| Error::invalid(format!("cannot read {}: {error}", dir.display())))?;
                for entry in entries.flatten() {
                    let path = entry.path();
                    if path.is_file() {
                        trust(&mut roots, &path)?;
                    }
                }
            }
            (None, None) => {
                _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs)
            }
        }
        Ok(roots)
    }

    /// For a client of plain HTTP only: no file is read and no server is trusted.
    pub fn trusting_nobody() -> Result<ClientConfig, Error> {
        Ok(builder()?.with_root_certificates(RootCertStore::empty()).with_no_client_auth())
    }

    /// Reads the certificates.
    pub fn build(&self) -> Result<ClientConfig, Error> {
        let name = self.server_name.clone().map(ServerName::try_from).transpose();
        let name = name.map_err(|_| Error::invalid("NOMAD_TLS_SERVER_NAME is not a host name"))?;
        let chain = if self.skip_verify {
            None
        } else {
            let chain = WebPkiServerVerifier::builder_with_provider(self.roots()?.into(), provider()).build();
            Some(chain.map_err(|_| Error::invalid("no certificate authority is known; set NOMAD_CACERT"))?)
        };
        let verifier = Verifier { chain, name, algorithms: provider().signature_verification_algorithms };
        let builder = builder()?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        match (&self.cert, &self.key) {
            (None, None) => Ok(builder.with_no_client_auth()),
            (Some(cert), Some(key)) => {
                let (chain, private_key) = identity(cert, key)?;
                builder.with_client_auth_cert(chain, private_key).map_err(|error| mismatch(cert, key, error))
            }
            _ => Err(Error::invalid("NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY go together; set both")),
        }
    }
}

fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, Error> {
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::invalid(error.to_string()))
}

/// The usual checks, for another name than the address's if one is given.
#[derive(Debug)]
struct Verifier {
    /// `None` if the user has asked for no check of the certificate.
    chain: Option<Arc<WebPkiServerVerifier>>,
    name: Option<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.chain {
            Some(chain) => {
                chain.verify_server_cert(own, others, self.name.as_ref().unwrap_or(name), ocsp, now)
            }
            None => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

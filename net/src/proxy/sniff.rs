//! Tells from a connection's first bytes what it carries.

use tokio_rustls::rustls::server::Acceptor;

/// A hello with post-quantum keys takes about 2 KiB.
const MAX_START: usize = 32 << 10;
const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    /// With the name of its server.
    Tls(String),
    Http,
    Other,
}

/// Gives nothing if it takes more bytes to tell. With `may_be_other`, only a whole request line counts as HTTP.
pub(super) fn identify(start: &[u8], may_be_other: bool) -> Option<Protocol> {
    if *start.first()? == TLS_HANDSHAKE {
        let mut acceptor = Acceptor::default();
        let mut rest = start;
        while start.len() < MAX_START && acceptor.read_tls(&mut rest).is_ok() {
            match acceptor.accept() {
                Ok(Some(hello)) => {
                    let name = hello
                        .client_hello()
                        .server_name()
                        .map(|name| name.trim_end_matches('.').to_ascii_lowercase());
                    return Some(name.map_or(Protocol::Other, Protocol::Tls));
                }
                Ok(None) if rest.is_empty() => return None,
                Ok(None) => {}
                Err(_) => break,
            }
        }
        return Some(Protocol::Other);
    }
    let mut words = start.split(|byte| b" \n".contains(byte));
    let has_method =
        words.next().is_some_and(|method| !method.is_empty() && method.iter().all(u8::is_ascii_uppercase));
    let has_version = words.nth(1).is_some_and(|version| version.starts_with(b"HTTP/1."));
    Some(if has_method && (has_version || !may_be_other) { Protocol::Http } else { Protocol::Other })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    fn hello(name: &'static str) -> Vec<u8> {
        let builder = ClientConfig::builder_with_provider(crate::outside::crypto())
            .with_safe_default_protocol_versions();
        let config = builder.unwrap().with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        let mut bytes = Vec::new();
        ClientConnection::new(Arc::new(config), name.try_into().unwrap())
            .unwrap()
            .write_tls(&mut bytes)
            .unwrap();
        bytes
    }

    #[test]
    fn a_hello_gives_its_name_once_it_is_whole() {
        let named = hello("PyPI.org");
        assert!((0..named.len()).all(|len| identify(&named[..len], true).is_none()));
        assert_eq!(identify(&named, true), Some(Protocol::Tls("pypi.org".into())));
        assert_eq!(identify(&hello("203.0.113.7"), true), Some(Protocol::Other));
    }

    #[test]
    fn what_only_looks_like_http_passes_where_any_protocol_may() {
        let found =
            [&b"GET / HTTP/1.1\r\n"[..], b"GET key\r\n", b"SSH-2.0-x\r\n"].map(|start| identify(start, true));
        assert_eq!(found, [Protocol::Http, Protocol::Other, Protocol::Other].map(Some));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_hello_is_never_taken_for_http(at in 1..200_usize, byte: u8) {
            let mut bytes = hello("pypi.org");
            bytes[at] = byte;
            prop_assert_ne!(identify(&bytes, false), Some(Protocol::Http));
        }
    }
}

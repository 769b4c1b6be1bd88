//! Passes a client's request to a peer, and its answer back, with streams and upgraded connections.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version, header};
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional_with_sizes;

use super::{Channel, Peers};
use crate::http::ConnectionPermit;

const HEADER: &str = "forkling-forwarded";
const BUFFER: usize = 64 << 10;

/// What a request's last daemon says of it. Only one on the forwarding channel has this.
#[derive(Clone, Copy, Default)]
pub(crate) struct Forwarded {
    /// How many daemons it has passed.
    pub hops: u8,
    /// Whether its client used TLS.
    pub has_tls: bool,
}

impl Forwarded {
    pub fn take_from(headers: &mut HeaderMap) -> Option<Self> {
        let value = headers.remove(HEADER)?;
        let (hops, has_tls) = value.to_str().ok()?.split_once(' ')?;
        Some(Self { hops: hops.parse().ok()?, has_tls: has_tls.parse().ok()? })
    }
}

/// Why a request got no answer.
pub(crate) struct Undelivered {
    pub why: String,
    /// The request, if nothing of it was sent.
    pub unsent: Option<Request>,
}

pub(crate) async fn forward(
    peers: &Peers,
    daemon: &str,
    mut request: Request,
) -> Result<Response, Box<Undelivered>> {
    let Some(link) = peers.link_to(daemon) else {
        return Err(Undelivered { why: "it is out of reach".into(), unsent: Some(request) }.into());
    };
    let extensions = request.extensions();
    let (permit, from_client) =
        (extensions.get::<ConnectionPermit>().cloned(), extensions.get::<OnUpgrade>().cloned());
    let hops = extensions.get::<Forwarded>().map_or(0, |forwarded| forwarded.hops) + 1;
    let note = format!("{hops} {}", permit.as_ref().is_some_and(|permit| permit.has_tls));
    request.headers_mut().insert(HEADER, HeaderValue::try_from(note).expect("it is plain text"));
    // Each connection decides for itself whether it lasts.
    *request.version_mut() = Version::HTTP_11;
    if from_client.is_none() {
        request.headers_mut().remove(header::CONNECTION);
    }
    let cut = link.cut_signal();
    let mut response = link.send(Channel::Forwarding, request).await.map_err(|failure| {
        let mut unsent = failure.unsent;
        unsent.iter_mut().for_each(|request| _ = request.headers_mut().remove(HEADER));
        Undelivered { why: failure.error.to_string(), unsent }
    })?;
    match from_client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        Some(from_client) => {
            let from_peer = hyper::upgrade::on(&mut response);
            tokio::spawn(cut.run_until_cancelled_owned(async move {
                let _permit = permit;
                let (client, peer) = tokio::try_join!(from_client, from_peer).ok()?;
                copy_bidirectional_with_sizes(
                    &mut TokioIo::new(client),
                    &mut TokioIo::new(peer),
                    BUFFER,
                    BUFFER,
                )
                .await
                .ok()
            }));
        }
        None => _ = response.headers_mut().remove(header::CONNECTION),
    }
    Ok(response.map(Body::new))
}

//! The Connect protocol with the JSON codec: makes routes of functions that take and give messages.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::{MethodRouter, post};
use forkling_protocol::{Request, TreeOperation, TreeRequest};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::envelope::{self, Fault, Incoming, MAX_MESSAGE};
use super::user;
use crate::gateway::agent::{Conversation, Target};
use crate::http::{Problem, Result};

const UNARY: &str = "application/json";
const STREAMING: &str = "application/connect+json";
const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(50);

/// The answer of a call that has nothing to say.
pub(super) const EMPTY: &str = "{}";

/// The JSON messages of a server's stream.
pub(super) type Messages = BoxStream<'static, Result<String>>;

#[derive(Clone)]
pub(super) struct Call {
    pub target: Target,
    pub user: Option<String>,
    pub timeout_ms: Option<u64>,
    deadline: Option<Instant>,
    keep_alive: Duration,
}

impl Call {
    fn new(target: Target, headers: &HeaderMap, content_type: &str) -> Result<Self> {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let given = text("content-type").and_then(|value| value.split(';').next()).unwrap_or_default();
        if !given.trim().eq_ignore_ascii_case(content_type) {
            let message =
                format!("Forkling speaks only Connect's JSON codec: send {content_type}, not {given:?}");
            return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        let encodings = ["content-encoding", "connect-content-encoding"].map(text);
        let is_plain = encodings.into_iter().flatten().all(|encoding| encoding == "identity");
        ensure!(is_plain, Problem::new(StatusCode::NOT_IMPLEMENTED, "Forkling takes no compressed calls"));
        // The protocol allows ten digits, which also keeps sums of times in range.
        let number = |name| {
            let parse = |text: &str| text.parse::<u64>().ok().filter(|_| text.len() <= 10);
            let bad = || Problem::invalid(format!("{name} must be a number of at most ten digits"));
            let number = text(name).map(|text| parse(text).ok_or_else(bad)).transpose();
            number.map(|number| number.filter(|&number| number > 0))
        };
        let timeout_ms = number("connect-timeout-ms")?;
        let user = user::from_headers(headers)?;
        let deadline = timeout_ms.map(|ms| Instant::now() + Duration::from_millis(ms));
        let keep_alive = number("keepalive-ping-interval")?.map_or(DEFAULT_KEEP_ALIVE, Duration::from_secs);
        Ok(Self { target, user, timeout_ms, deadline, keep_alive })
    }

    pub async fn open(&self, request: Request) -> Result<Conversation> {
        Conversation::open(&self.target, request).await
    }

    /// A request about a path, on behalf of the call's user.
    pub fn on_path(&self, path: String, operation: TreeOperation) -> Request {
        Request::Tree(TreeRequest { path, owner: self.user.clone(), operation })
    }

    /// Carries out a request whose only answer is `Done`.
    pub async fn perform(&self, request: Request) -> Result<String> {
        self.open(request).await?.done().await?;
        Ok(EMPTY.to_owned())
    }

    async fn in_time<T, E: From<Problem>>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        match self.deadline {
            Some(deadline) if deadline <= Instant::now() => Err(too_late().into()),
            Some(deadline) => timeout_at(deadline, work).await.map_err(|_| too_late())?,
            None => work.await,
        }
    }

    /// The SDKs pass the message on, so it has the words which programs know from E2B.
    fn explain(&self, problem: Problem) -> Fault {
        let fault = Fault::from(problem);
        let is_gone = || self.target.daemon.engine.sandbox(self.target.id()).is_none();
        if fault.status == StatusCode::SERVICE_UNAVAILABLE && is_gone() {
            let message = "the sandbox was killed or reached its end of life";
            return Problem::new(StatusCode::BAD_GATEWAY, message).into();
        }
        fault
    }
}

pub(super) fn too_late() -> Problem {
    Problem::new(StatusCode::GATEWAY_TIMEOUT, "the call's time ran out")
}

pub(super) fn unary<T, E, F>(handler: fn(Call, T) -> F) -> MethodRouter
where
    T: DeserializeOwned + Send + 'static,
    E: Into<Fault> + 'static,
    F: Future<Output = Result<String, E>> + Send + 'static,
{
    post(move |target: Target, headers: HeaderMap, body: Body| async move {
        let call = Call::new(target, &headers, UNARY)?;
        let answer = call.in_time(async {
            let mut json = Vec::new();
            let mut body = envelope::read_body(body).take(MAX_MESSAGE as u64 + 1);
            body.read_to_end(&mut json).await.map_err(envelope::broken)?;
            ensure!(json.len() <= MAX_MESSAGE, envelope::too_large());
            handler(call.clone(), envelope::parse(&json)?).await.map_err(Into::<Fault>::into)
        });
        Ok::<_, Fault>(([(header::CONTENT_TYPE, UNARY)], answer.await?))
    })
}

pub(super) fn client_stream<F>(handler: fn(Call, Incoming) -> F) -> MethodRouter
where
    F: Future<Output = Result<String>> + Send + 'static,
{
    post(move |target: Target, headers: HeaderMap, body: Body| async move {
        let call = Call::new(target, &headers, STREAMING)?;
        let body = match call.in_time(handler(call.clone(), Incoming(envelope::read_body(body)))).await {
            Ok(answer) => [envelope::message(&answer), envelope::end(None)].concat().into(),
            Err(problem) => envelope::end(Some(call.explain(problem))),
        };
        Ok::<_, Fault>(([(header::CONTENT_TYPE, STREAMING)], body))
    })
}

/// `keep_alive` is the message that fills a silence.
pub(super) fn server_stream<T, F>(handler: fn(Call, T) -> F, keep_alive: &'static str) -> MethodRouter
where
    T: DeserializeOwned + Send + 'static,
    F: Future<Output = Result<Messages>> + Send + 'static,
{
    post(move |target: Target, headers: HeaderMap, body: Body| async move {
        let call = Call::new(target, &headers, STREAMING)?;
        let opened = call.in_time(async {
            let mut incoming = Incoming(envelope::read_body(body));
            match (incoming.next::<T>().await?, incoming.next::<T>().await?) {
                (Some(request), None) => handler(call.clone(), request).await,
                _ => Err(Problem::invalid("this call takes exactly one message")),
            }
        });
        let messages = opened.await.unwrap_or_else(|problem| stream::iter([Err(problem)]).boxed());
        let envelopes = stream::unfold(Some((call, messages)), move |open| async move {
            let (call, mut messages) = open?;
            let next = async {
                let next = timeout(call.keep_alive, messages.next()).await;
                next.unwrap_or_else(|_| Some(Ok(keep_alive.to_owned()))).transpose()
            };
            Some(match call.in_time(next).await {
                Ok(Some(json)) => (envelope::message(&json), Some((call, messages))),
                ended => (envelope::end(ended.err().map(|problem| call.explain(problem))), None),
            })
        });
        let body = Body::from_stream(envelopes.map(Ok::<_, Infallible>));
        Ok::<_, Fault>(([(header::CONTENT_TYPE, STREAMING)], body))
    })
}

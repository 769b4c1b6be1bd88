//! A blocking client for the control API. It speaks just the HTTP/1.1 that this daemon does, because it
//! must hand upgraded connections back as plain sockets.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use forkling_engine::{
    BuildOptions, Caches, CheckpointInfo, CheckpointOptions, Collection, Confinement, CreateOptions, Error,
    Home, LogLine, PauseOptions, Result, ResumeOptions, SandboxInfo, TemplateInfo, Usage, Verification,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::templates::BuildEvent;
use crate::{KEY_HEADER, PREFIX, Status, discovery, tunnel};

const MAX_HEAD: usize = 8192;

/// The methods are the [`Engine`](forkling_engine::Engine)'s.
#[derive(Clone)]
pub struct Client {
    status: Status,
    key: String,
}

impl Client {
    /// A client for the home's daemon, if one is ready.
    pub fn of(home: &Home) -> Result<Option<Self>> {
        Status::of(home).map(|status| Self::new(home, status)).transpose()
    }

    pub(crate) fn new(home: &Home, status: Status) -> Result<Self> {
        Ok(Self { status, key: discovery::key(home)? })
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn shut_down(&self) -> Result<()> {
        self.call("POST", "/shutdown", None::<&()>)
    }

    pub fn drain(&self) -> Result<()> {
        self.call("POST", "/drain", None::<&()>)
    }

    pub fn prepare(&self, options: &CreateOptions) -> Result<()> {
        self.call("POST", "/prepare", Some(options))
    }

    pub fn list(&self) -> Result<Vec<SandboxInfo>> {
        self.call("GET", "/sandboxes", None::<&()>)
    }

    pub fn create(&self, options: &CreateOptions) -> Result<SandboxInfo> {
        self.call("POST", "/sandboxes", Some(options))
    }

    pub fn inspect(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.call("GET", &path(sandbox, "")?, None::<&()>)
    }

    pub fn remove(&self, sandbox: &str) -> Result<()> {
        self.call("DELETE", &path(sandbox, "")?, None::<&()>)
    }

    pub fn pause(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/pause")?, None::<&()>)
    }

    pub fn pause_with(&self, sandbox: &str, options: PauseOptions) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/pause")?, Some(&options))
    }

    pub fn resume(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/resume")?, None::<&()>)
    }

    pub fn resume_with(&self, sandbox: &str, options: ResumeOptions) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/resume")?, Some(&options))
    }

    pub fn fork(&self, sandbox: &str, count: usize) -> Result<Vec<SandboxInfo>> {
        self.call("POST", &path(sandbox, "/fork")?, Some(&serde_json::json!({ "count": count })))
    }

    pub fn checkpoint(&self, sandbox: &str, options: &CheckpointOptions) -> Result<CheckpointInfo> {
        self.call("POST", &path(sandbox, "/checkpoint")?, Some(options))
    }

    pub fn checkpoints(&self) -> Result<Vec<CheckpointInfo>> {
        self.call("GET", "/checkpoints", None::<&()>)
    }

    pub fn templates(&self) -> Result<Vec<TemplateInfo>> {
        self.call("GET", "/templates", None::<&()>)
    }

    pub fn template(&self, reference: &str) -> Result<TemplateInfo> {
        self.call("GET", &template_path(reference, "")?, None::<&()>)
    }

    pub fn tag_template(&self, reference: &str, tags: &[String]) -> Result<TemplateInfo> {
        self.call("POST", &template_path(reference, "/tags")?, Some(&tags))
    }

    pub fn remove_template(&self, reference: &str) -> Result<()> {
        self.call("DELETE", &template_path(reference, "")?, None::<&()>)
    }

    /// The build is cancelled if this process dies.
    pub fn build_template(
        &self,
        options: &BuildOptions,
        mut log: impl FnMut(LogLine),
    ) -> Result<TemplateInfo> {
        let body = serde_json::to_vec(options).map_err(Error::failed)?;
        // In HTTP/1.0 a stream comes without chunks.
        let (stream, _) = self.request_in("1.0", "POST", "/builds", "", &body)?;
        for line in BufReader::new(stream).lines().map_while(io::Result::ok) {
            match serde_json::from_str(&line) {
                Ok(BuildEvent::Log(line)) => log(line),
                Ok(BuildEvent::Built(info)) => return Ok(info),
                Ok(BuildEvent::Failed(error)) => return Err(error),
                Err(_) => {}
            }
        }
        Err(Error::failed(format!("lost the daemon during the build of {}", options.name)))
    }

    pub fn usage(&self) -> Result<Usage> {
        self.call("GET", "/store", None::<&()>)
    }

    pub fn caches(&self) -> Result<Caches> {
        self.call("GET", "/caches", None::<&()>)
    }

    pub fn collect(&self) -> Result<Collection> {
        self.call("POST", "/store/collect", None::<&()>)
    }

    pub fn verify(&self) -> Result<Verification> {
        self.call("POST", "/store/verify", None::<&()>)
    }

    pub fn confinement(&self) -> Result<Confinement> {
        self.call("GET", "/confinement", None::<&()>)
    }

    pub fn logs(&self, sandbox: &str) -> Result<Vec<u8>> {
        Ok(self.request("GET", &path(sandbox, "/logs")?, "", &[])?.1)
    }

    pub fn connect(&self, sandbox: &str) -> Result<TcpStream> {
        self.upgrade(&path(sandbox, "/agent")?)
    }

    pub fn console(&self, sandbox: &str) -> Result<TcpStream> {
        self.upgrade(&path(sandbox, "/console")?)
    }

    /// The daemon removes the sandbox when the returned stream closes.
    pub fn lease(&self, sandbox: &str) -> Result<TcpStream> {
        self.upgrade(&path(sandbox, "/lease")?)
    }

    fn upgrade(&self, path: &str) -> Result<TcpStream> {
        let headers = format!("connection: upgrade\r\nupgrade: {}\r\n", tunnel::PROTOCOL);
        Ok(self.request("GET", path, &headers, &[])?.0)
    }

    pub(crate) fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: Option<&impl Serialize>,
    ) -> Result<T> {
        let body = body.map(serde_json::to_vec).transpose().map_err(Error::failed)?.unwrap_or_default();
        let (_, answer) = self.request(method, path, "content-type: application/json\r\n", &body)?;
        decode(&answer)
    }

    fn request(&self, method: &str, path: &str, headers: &str, body: &[u8]) -> Result<(TcpStream, Vec<u8>)> {
        self.request_in("1.1", method, path, headers, body)
    }

    pub(crate) fn request_in(
        &self,
        version: &str,
        method: &str,
        path: &str,
        headers: &str,
        body: &[u8],
    ) -> Result<(TcpStream, Vec<u8>)> {
        let headers = format!("{headers}content-length: {}\r\n", body.len());
        self.exchange(version, method, path, &headers, |stream, head| {
            stream.write_all(&[head, body].concat())
        })
    }

    /// `send` is given the request's head, and writes it and the body.
    pub(crate) fn exchange(
        &self,
        version: &str,
        method: &str,
        path: &str,
        headers: &str,
        send: impl FnOnce(&mut dyn Write, &[u8]) -> io::Result<()>,
    ) -> Result<(TcpStream, Vec<u8>)> {
        let address = self.status.url.trim_start_matches("http://");
        let head = format!(
            "{method} {PREFIX}{path} HTTP/{version}\r\nhost: {address}\r\n{KEY_HEADER}: {}\r\n{headers}\r\n",
            self.key
        );
        let exchange = || {
            let mut stream = TcpStream::connect(address)?;
            stream.set_nodelay(true)?;
            send(&mut stream, head.as_bytes())?;
            let (code, len) = read_head(&mut stream)?;
            let mut answer = vec![0; len];
            stream.read_exact(&mut answer).map(|()| (code, stream, answer))
        };
        match exchange().map_err(|error| Error::failed(format!("lost the daemon at {address}: {error}")))? {
            (..300, stream, answer) => Ok((stream, answer)),
            (code, _, answer) => Err(serde_json::from_slice(&answer).unwrap_or_else(|_| {
                Error::failed(format!("the daemon answered {code}: {}", String::from_utf8_lossy(&answer)))
            })),
        }
    }
}

pub(crate) fn decode<T: DeserializeOwned>(answer: &[u8]) -> Result<T> {
    serde_json::from_slice(answer)
        .map_err(|error| Error::failed(format!("the daemon's answer makes no sense: {error}")))
}

/// Only the slash in a checkpoint's name needs escaping.
pub(crate) fn path(sandbox: &str, rest: &str) -> Result<String> {
    let possible = sandbox.starts_with(|c: char| c.is_ascii_alphanumeric())
        && sandbox.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:".contains(c));
    if possible {
        Ok(format!("/sandboxes/{}{rest}", sandbox.replace('/', "%2F")))
    } else {
        Err(Error::no_sandbox(sandbox))
    }
}

fn template_path(reference: &str, rest: &str) -> Result<String> {
    forkling_engine::split_template(reference)?;
    Ok(format!("/templates/{}{rest}", reference.replace('/', "%2F")))
}

/// Returns the status code and the body's length, and reads nothing beyond the head.
fn read_head(stream: &mut TcpStream) -> io::Result<(u16, usize)> {
    let (mut head, mut waiting) = (Vec::new(), [0; MAX_HEAD]);
    while head.len() < MAX_HEAD {
        let known = head.len();
        let len = match stream.peek(&mut waiting) {
            Ok(0) => return Err(io::Error::other("it closed the connection")),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        };
        head.extend(&waiting[..len]);
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(end) = response.parse(&head).map_err(io::Error::other)? else {
            stream.read_exact(&mut waiting[..len])?;
            continue;
        };
        stream.read_exact(&mut waiting[..end - known])?;
        let length =
            response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
        let length = length.map_or(Ok(0), |header| String::from_utf8_lossy(header.value).parse());
        return Ok((response.code.unwrap_or_default(), length.map_err(io::Error::other)?));
    }
    Err(io::Error::other("its answer has no end"))
}

//! A blocking client for the control API. It speaks just the HTTP/1.1 that this daemon does, because it
//! must hand upgraded connections back as plain sockets.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use forkling_engine::{
    BuildOptions, Caches, CheckpointInfo, CheckpointOptions, Collection, Confinement, CreateOptions, Diff,
    DiffOptions, EachOptions, Error, Holder, Home, HostTask, LogLine, PauseOptions, Result, ResumeOptions,
    SandboxInfo, Stats, TemplateInfo, TreeNode, Trial, Usage, Verification,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::discovery::{self, Status};
use super::types::{BuildEvent, HostTaskReport, Limits, RemoveTree, Rollback};
use super::{KEY_HEADER, PREFIX, TUNNEL_PROTOCOL};

const MAX_HEAD: usize = 8192;
const CHUNK: usize = 1 << 20;

/// A blocking client of one daemon. [`Engine`](forkling_engine::Engine) says more of each call with the same name.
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

    /// What the daemon published when it got ready.
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// The home's API key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Pauses every sandbox and ends the daemon.
    pub fn shut_down(&self) -> Result<()> {
        self.call("POST", "/shutdown", None::<&()>)
    }

    /// The same as [`Self::shut_down`], but succeeds only once the store has everything.
    pub fn drain(&self) -> Result<()> {
        self.call("POST", "/drain", None::<&()>)
    }

    /// Boots the template for these options, so that sandboxes start from it at once.
    pub fn prepare(&self, options: &CreateOptions) -> Result<()> {
        self.call("POST", "/prepare", Some(options))
    }

    /// Every sandbox, oldest first.
    pub fn list(&self) -> Result<Vec<SandboxInfo>> {
        self.call("GET", "/sandboxes", None::<&()>)
    }

    /// Starts a sandbox from a template.
    pub fn create(&self, options: &CreateOptions) -> Result<SandboxInfo> {
        self.call("POST", "/sandboxes", Some(options))
    }

    /// All that is known of a sandbox.
    pub fn inspect(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.call("GET", &path(sandbox, "")?, None::<&()>)
    }

    /// Ends and forgets a sandbox or a checkpoint.
    pub fn remove(&self, sandbox: &str) -> Result<()> {
        self.call("DELETE", &path(sandbox, "")?, None::<&()>)
    }

    /// Returns once the sandbox's state is durable.
    pub fn pause(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/pause")?, None::<&()>)
    }

    /// [`Self::pause`], with options.
    pub fn pause_with(&self, sandbox: &str, options: PauseOptions) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/pause")?, Some(&options))
    }

    /// Continues a paused sandbox, or recovers one that has ended.
    pub fn resume(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/resume")?, None::<&()>)
    }

    /// [`Self::resume`], with options.
    pub fn resume_with(&self, sandbox: &str, options: ResumeOptions) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/resume")?, Some(&options))
    }

    /// Starts `count` copies of a sandbox or a checkpoint.
    pub fn fork(&self, sandbox: &str, count: usize) -> Result<Vec<SandboxInfo>> {
        self.call("POST", &path(sandbox, "/fork")?, Some(&serde_json::json!({ "count": count })))
    }

    /// Keeps a sandbox's present state.
    pub fn checkpoint(&self, sandbox: &str, options: &CheckpointOptions) -> Result<CheckpointInfo> {
        self.call("POST", &path(sandbox, "/checkpoint")?, Some(options))
    }

    /// Every checkpoint, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<CheckpointInfo>> {
        self.call("GET", "/checkpoints", None::<&()>)
    }

    /// Every build of the users' templates.
    pub fn templates(&self) -> Result<Vec<TemplateInfo>> {
        self.call("GET", "/templates", None::<&()>)
    }

    /// The build that `NAME[:TAG]` stands for.
    pub fn template(&self, reference: &str) -> Result<TemplateInfo> {
        self.call("GET", &template_path(reference, "")?, None::<&()>)
    }

    /// Gives a build more tags.
    pub fn tag_template(&self, reference: &str, tags: &[String]) -> Result<TemplateInfo> {
        self.call("POST", &template_path(reference, "/tags")?, Some(&tags))
    }

    /// Removes a template, or one of its tags.
    pub fn remove_template(&self, reference: &str) -> Result<()> {
        self.call("DELETE", &template_path(reference, "")?, None::<&()>)
    }

    /// Builds a template, and gives `log` each line on the way. The build is cancelled if this process dies.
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

    /// What the store takes up.
    pub fn usage(&self) -> Result<Usage> {
        self.call("GET", "/store", None::<&()>)
    }

    /// What is held in RAM only to make starts quick.
    pub fn caches(&self) -> Result<Caches> {
        self.call("GET", "/caches", None::<&()>)
    }

    /// Frees now what nothing needs.
    pub fn collect(&self) -> Result<Collection> {
        self.call("POST", "/store/collect", None::<&()>)
    }

    /// Reads all that is stored, and names what is damaged.
    pub fn verify(&self) -> Result<Verification> {
        self.call("POST", "/store/verify", None::<&()>)
    }

    /// Has a worker try to get out of its confinement.
    pub fn confinement(&self) -> Result<Confinement> {
        self.call("GET", "/confinement", None::<&()>)
    }

    /// The end of the guest's console.
    pub fn logs(&self, sandbox: &str) -> Result<Vec<u8>> {
        Ok(self.request("GET", &path(sandbox, "/logs")?, "", &[])?.1)
    }

    /// A stream to the guest's agent, good for one operation of its protocol.
    pub fn connect(&self, sandbox: &str) -> Result<TcpStream> {
        self.upgrade(&path(sandbox, "/agent")?)
    }

    /// Takes over the guest's serial port.
    pub fn console(&self, sandbox: &str) -> Result<TcpStream> {
        self.upgrade(&path(sandbox, "/console")?)
    }

    /// The daemon removes the sandbox when the returned stream closes.
    pub fn lease(&self, sandbox: &str) -> Result<TcpStream> {
        self.upgrade(&path(sandbox, "/lease")?)
    }

    /// Replaces a sandbox's state with a checkpoint's.
    pub fn rollback(&self, sandbox: &str, checkpoint: &str) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/rollback")?, Some(&Rollback { checkpoint: checkpoint.to_owned() }))
    }

    /// All that descends from `root`, or everything.
    pub fn tree(&self, root: Option<&str>) -> Result<Vec<TreeNode>> {
        self.call("GET", &root.map_or(Ok("/tree".into()), |root| path(root, "/tree"))?, None::<&()>)
    }

    /// Removes `root` and its descendants, except `keep` and its ancestors. Returns their ids.
    pub fn remove_tree(&self, root: &str, keep: Option<&str>) -> Result<Vec<String>> {
        self.call("DELETE", &path(root, "/tree")?, Some(&RemoveTree { keep: keep.map(str::to_owned) }))
    }

    /// What it takes to get from one sandbox or checkpoint to another.
    pub fn diff(&self, from: &str, to: &str, options: &DiffOptions) -> Result<Diff> {
        self.call("POST", &path(from, &path(to, "")?.replacen("sandboxes", "diff", 1))?, Some(options))
    }

    /// Runs each command in its own fork. It is cancelled if this process dies.
    pub fn each(&self, source: &str, options: &EachOptions) -> Result<Vec<Trial>> {
        self.call("POST", &path(source, "/each")?, Some(options))
    }

    /// What each sandbox uses.
    pub fn stats(&self) -> Result<Vec<Stats>> {
        self.call("GET", "/stats", None::<&()>)
    }

    /// Changes the idle time or the CPU budget.
    pub fn set_limits(&self, reference: &str, limits: Limits) -> Result<()> {
        self.call("POST", &path(reference, "/limits")?, Some(&limits))
    }

    /// All that a sandbox or checkpoint needs, as one stream. It may end early; [`check_export`](forkling_engine::check_export) tells.
    pub fn export(&self, source: &str) -> Result<impl Read + use<>> {
        // In HTTP/1.0 a stream comes without chunks.
        Ok(self.request_in("1.0", "GET", &path(source, "/export")?, "", &[])?.0)
    }

    /// Takes in an export under a new id.
    pub fn import(&self, mut source: impl Read, name: Option<&str>) -> Result<Holder> {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(name.map(|name| ("name", name)))
            .finish();
        let mut unreadable = None;
        let send = |stream: &mut dyn Write, head: &[u8]| {
            stream.write_all(head)?;
            loop {
                let mut chunk = Vec::with_capacity(CHUNK);
                if let Err(error) = source.by_ref().take(CHUNK as u64).read_to_end(&mut chunk) {
                    unreadable = Some(Error::failed(format!("cannot read the export: {error}")));
                    return Err(error);
                }
                stream.write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"].concat())?;
                if chunk.is_empty() {
                    return Ok(());
                }
            }
        };
        let answer = self.exchange(
            "1.1",
            "POST",
            &format!("/imports?{query}"),
            "transfer-encoding: chunked\r\n",
            send,
        );
        decode(&unreadable.map_or(answer, Err)?.1)
    }

    pub(crate) fn take_host_task(&self, number: u64) -> Result<HostTask> {
        self.call("GET", &format!("/host_tasks/{number}"), None::<&()>)
    }

    pub(crate) fn report_host_task(&self, number: u64, report: &HostTaskReport) -> Result<()> {
        self.call("POST", &format!("/host_tasks/{number}"), Some(report))
    }

    fn upgrade(&self, path: &str) -> Result<TcpStream> {
        let headers = format!("connection: upgrade\r\nupgrade: {}\r\n", TUNNEL_PROTOCOL);
        Ok(self.request("GET", path, &headers, &[])?.0)
    }

    fn call<T: DeserializeOwned>(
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

    fn request_in(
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
    fn exchange(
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

fn decode<T: DeserializeOwned>(answer: &[u8]) -> Result<T> {
    serde_json::from_slice(answer)
        .map_err(|error| Error::failed(format!("the daemon's answer makes no sense: {error}")))
}

/// Only the slash in a checkpoint's name needs escaping.
fn path(sandbox: &str, rest: &str) -> Result<String> {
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

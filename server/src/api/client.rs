//! The client of the native API.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use axum::body::Body;
use forkling_engine::{
    Annotations, BuildOptions, Caches, CheckpointInfo, CheckpointOptions, Collection, Confinement,
    CreateOptions, Diff, DiffOptions, EachOptions, Error, ForkOptions, GrowOptions, Holder, Home, HostTask,
    ImportOptions, ListOptions, LogLine, PauseOptions, PeerStatus, Project, Result, ResumeOptions,
    SandboxInfo, Stats, TemplateInfo, TreeNode, TreeOptions, Trial, Usage, Verification,
};
use hyper::Request;
use hyper::header::{self, HeaderValue};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::endpoint::Endpoint;
use super::transport::{Connection, Download, Tunnel, lost};
use super::types::{BuildEvent, HostTaskReport, Limits, RemoveTree, Rollback, Uploaded};
use super::{KEY_HEADER, PREFIX, PROJECT_HEADER, Status, TUNNEL_PROTOCOL, discovery};

/// A blocking client of one daemon. [`Engine`](forkling_engine::Engine) says more of each call with the same name.
///
/// In async code, make its calls on a blocking thread: they panic on a thread that runs tasks.
#[derive(Clone)]
pub struct Client {
    status: Status,
    endpoint: Endpoint,
    key: String,
    project: Option<Project>,
    /// Comes before every path.
    prefix: &'static str,
}

impl Client {
    /// A client for the home's daemon, if one is ready.
    pub fn of(home: &Home) -> Result<Option<Self>> {
        Status::of(home).map(|status| Self::new(home, status)).transpose()
    }

    pub(crate) fn new(home: &Home, status: Status) -> Result<Self> {
        let endpoint = Endpoint::local(&status.url);
        Ok(Self { status, endpoint, key: discovery::key(home)?, project: None, prefix: PREFIX })
    }

    /// A client for the daemon at `https://HOST[:PORT]`. Its certificate must come from the authority in that PEM
    /// file, or without one from any that this machine trusts. Plain `http://` is only for loopback.
    pub fn remote(url: &str, key: &str, authority: Option<&Path>) -> Result<Self> {
        let endpoint = Endpoint::parse(url, authority)?;
        let client =
            Self { status: Status::unknown(), endpoint, key: String::new(), project: None, prefix: PREFIX };
        let client = client.with_key(key);
        let status = Status { url: url.trim_end_matches('/').to_owned(), ..client.call("GET", "/status")? };
        Ok(Self { status, ..client })
    }

    /// The same daemon, with another key.
    #[must_use]
    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.to_owned(), ..self.clone() }
    }

    /// Acts in a project that is not its key's, as an administrator of the default project may.
    #[must_use]
    pub fn in_project(&self, project: &Project) -> Self {
        Self { project: Some(project.clone()), ..self.clone() }
    }

    /// For E2B's routes.
    pub(super) fn at_root(&self) -> Self {
        Self { prefix: "", ..self.clone() }
    }

    /// What the daemon published when it got ready.
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// The key that it sends.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Pauses every sandbox and ends the daemon.
    pub fn shut_down(&self) -> Result<()> {
        self.call("POST", "/shutdown")
    }

    /// The same as [`Self::shut_down`], but succeeds only once the store has everything.
    pub fn drain(&self) -> Result<()> {
        self.call("POST", "/drain")
    }

    /// Boots the template for these options, so that sandboxes start from it at once.
    pub fn prepare(&self, options: &CreateOptions) -> Result<()> {
        self.call_with("POST", "/prepare", options)
    }

    /// Every sandbox, oldest first.
    pub fn list(&self) -> Result<Vec<SandboxInfo>> {
        self.call("GET", "/sandboxes")
    }

    /// [`Self::list`], with options.
    pub fn list_with(&self, options: &ListOptions) -> Result<Vec<SandboxInfo>> {
        let ListOptions { labels, states, template, sort, reverse, limit, usage, .. } = options;
        let query = serde_json::json!({
            "label": labels, "state": states, "template": template, "sort": sort, "reverse": reverse, "limit": limit, "usage": usage,
        });
        self.call("GET", &format!("/sandboxes?{}", query_of(&query)))
    }

    /// Starts a sandbox from a template.
    pub fn create(&self, options: &CreateOptions) -> Result<SandboxInfo> {
        self.call_with("POST", "/sandboxes", options)
    }

    /// All that is known of a sandbox.
    pub fn inspect(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.call("GET", &path(sandbox, "")?)
    }

    /// Ends and forgets a sandbox or a checkpoint.
    pub fn remove(&self, sandbox: &str) -> Result<()> {
        self.call("DELETE", &path(sandbox, "")?)
    }

    /// Returns once the sandbox's state is durable.
    pub fn pause(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/pause")?)
    }

    /// [`Self::pause`], with options.
    pub fn pause_with(&self, sandbox: &str, options: PauseOptions) -> Result<SandboxInfo> {
        self.call_with("POST", &path(sandbox, "/pause")?, &options)
    }

    /// Continues a paused sandbox, or recovers one that has ended.
    pub fn resume(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.call("POST", &path(sandbox, "/resume")?)
    }

    /// [`Self::resume`], with options.
    pub fn resume_with(&self, sandbox: &str, options: ResumeOptions) -> Result<SandboxInfo> {
        self.call_with("POST", &path(sandbox, "/resume")?, &options)
    }

    /// Gives a sandbox more memory or disk.
    pub fn grow(&self, sandbox: &str, options: GrowOptions) -> Result<SandboxInfo> {
        self.call_with("POST", &path(sandbox, "/grow")?, &options)
    }

    /// Starts `count` copies of a sandbox or a checkpoint.
    pub fn fork(&self, sandbox: &str, count: usize) -> Result<Vec<SandboxInfo>> {
        let mut options = ForkOptions::default();
        options.count = count;
        self.fork_with(sandbox, &options)
    }

    /// [`Self::fork`], with options.
    pub fn fork_with(&self, source: &str, options: &ForkOptions) -> Result<Vec<SandboxInfo>> {
        self.call_with("POST", &path(source, "/fork")?, options)
    }

    /// Keeps a sandbox's present state.
    pub fn checkpoint(&self, sandbox: &str, options: &CheckpointOptions) -> Result<CheckpointInfo> {
        self.call_with("POST", &path(sandbox, "/checkpoint")?, options)
    }

    /// Every checkpoint, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<CheckpointInfo>> {
        self.call("GET", "/checkpoints")
    }

    /// Every build of the users' templates.
    pub fn templates(&self) -> Result<Vec<TemplateInfo>> {
        self.call("GET", "/templates")
    }

    /// The build that `NAME[:TAG]` stands for.
    pub fn template(&self, reference: &str) -> Result<TemplateInfo> {
        self.call("GET", &template_path(reference, "")?)
    }

    /// Gives a build more tags.
    pub fn tag_template(&self, reference: &str, tags: &[String]) -> Result<TemplateInfo> {
        self.call_with("POST", &template_path(reference, "/tags")?, &tags)
    }

    /// Removes a template, or one of its tags.
    pub fn remove_template(&self, reference: &str) -> Result<()> {
        self.call("DELETE", &template_path(reference, "")?)
    }

    /// Builds a template, and gives `log` each line on the way. The build is cancelled if this process dies.
    pub fn build_template(
        &self,
        options: &BuildOptions,
        mut log: impl FnMut(LogLine),
    ) -> Result<TemplateInfo> {
        let stream = self.send("POST", "/builds", json(options)?)?;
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
        self.call("GET", "/store")
    }

    /// What is held in RAM only to make starts quick.
    pub fn caches(&self) -> Result<Caches> {
        self.call("GET", "/caches")
    }

    /// The daemons of its fleet that answer.
    pub fn daemons(&self) -> Result<Vec<PeerStatus>> {
        self.call("GET", "/daemons")
    }

    /// Frees now what nothing needs.
    pub fn collect(&self) -> Result<Collection> {
        self.call("POST", "/store/collect")
    }

    /// Reads all that is stored, and names what is damaged.
    pub fn verify(&self) -> Result<Verification> {
        self.call("POST", "/store/verify")
    }

    /// Has a worker try to get out of its confinement.
    pub fn confinement(&self) -> Result<Confinement> {
        self.call("GET", "/confinement")
    }

    /// The end of the guest's console.
    pub fn logs(&self, sandbox: &str) -> Result<Vec<u8>> {
        self.read_all(self.send("GET", &path(sandbox, "/logs")?, Body::empty())?)
    }

    /// A stream to the guest's agent, good for one operation of its protocol.
    pub fn connect(&self, sandbox: &str) -> Result<Tunnel> {
        self.upgrade(&path(sandbox, "/agent")?)
    }

    /// Takes over the guest's serial port.
    pub fn console(&self, sandbox: &str) -> Result<Tunnel> {
        self.upgrade(&path(sandbox, "/console")?)
    }

    /// The daemon removes the sandbox when the last such stream closes.
    pub fn lease(&self, sandbox: &str) -> Result<Tunnel> {
        self.upgrade(&path(sandbox, "/lease")?)
    }

    /// Replaces a sandbox's state with a checkpoint's.
    pub fn rollback(&self, sandbox: &str, checkpoint: &str) -> Result<SandboxInfo> {
        self.call_with("POST", &path(sandbox, "/rollback")?, &Rollback { checkpoint: checkpoint.to_owned() })
    }

    /// All that descends from `root`, or everything.
    pub fn tree(&self, root: Option<&str>) -> Result<Vec<TreeNode>> {
        self.tree_with(root, &TreeOptions::default())
    }

    /// [`Self::tree`], with options.
    pub fn tree_with(&self, root: Option<&str>, options: &TreeOptions) -> Result<Vec<TreeNode>> {
        let TreeOptions { labels, min_score, best, sizes, .. } = options;
        let query =
            serde_json::json!({ "label": labels, "min_score": min_score, "best": best, "sizes": sizes });
        let route = format!("/tree?{}", query_of(&query));
        self.call("GET", &root.map_or(Ok(route.clone()), |root| path(root, &route))?)
    }

    /// Changes the labels, the score or the output of a sandbox or a checkpoint.
    pub fn annotate(&self, reference: &str, changes: &Annotations) -> Result<()> {
        self.call_with("POST", &path(reference, "/annotations")?, changes)
    }

    /// The address of the web page. Within five minutes, it signs one browser in with this client's key.
    pub fn page_link(&self) -> Result<String> {
        let ticket: String = self.call("POST", "/tickets")?;
        Ok(format!("{}/ui/#ticket={ticket}", self.status.url))
    }

    /// Removes `root` and its descendants, except `keep` and its ancestors. Returns their ids.
    pub fn remove_tree(&self, root: &str, keep: Option<&str>) -> Result<Vec<String>> {
        self.call_with("DELETE", &path(root, "/tree")?, &RemoveTree { keep: keep.map(str::to_owned) })
    }

    /// What it takes to get from one sandbox or checkpoint to another.
    pub fn diff(&self, from: &str, to: &str, options: &DiffOptions) -> Result<Diff> {
        self.call_with("POST", &path(from, &path(to, "")?.replacen("sandboxes", "diff", 1))?, options)
    }

    /// Runs each command in its own fork. It is cancelled if this process dies.
    pub fn each(&self, source: &str, options: &EachOptions) -> Result<Vec<Trial>> {
        self.call_with("POST", &path(source, "/each")?, options)
    }

    /// The same, but it is also cancelled once `is_unwanted` gives true.
    pub fn each_until(
        &self,
        source: &str,
        options: &EachOptions,
        is_unwanted: &dyn Fn() -> bool,
    ) -> Result<Vec<Trial>> {
        let request = self.request("POST", &path(source, "/each")?, json(options)?)?;
        decode(&self.read_all(Connection::to(&self.endpoint)?.send_until(request, is_unwanted)?)?)
    }

    /// What each sandbox uses.
    pub fn stats(&self) -> Result<Vec<Stats>> {
        self.call("GET", "/stats")
    }

    /// Changes the idle time or the CPU budget.
    pub fn set_limits(&self, reference: &str, limits: Limits) -> Result<()> {
        self.call_with("POST", &path(reference, "/limits")?, &limits)
    }

    /// All that a sandbox or checkpoint needs, as one stream. It may end early;
    /// [`check_export`](forkling_engine::check_export) tells.
    pub fn export(&self, source: &str) -> Result<impl Read + use<>> {
        self.send("GET", &path(source, "/export")?, Body::empty())
    }

    /// Takes in an export under a new id.
    pub fn import(&self, source: impl Read, options: &ImportOptions) -> Result<Holder> {
        decode(&self.send_all("POST", &format!("/imports?{}", query_of(options)), "the export", source)?)
    }

    /// Hands a file to the daemon for one build or one kernel, and returns the path to give for it.
    pub fn upload(&self, source: impl Read) -> Result<PathBuf> {
        Ok(decode::<Uploaded>(&self.send_all("POST", "/uploads", "the upload", source)?)?.path)
    }

    pub(crate) fn take_host_task(&self, number: u64) -> Result<HostTask> {
        self.call("GET", &format!("/host_tasks/{number}"))
    }

    pub(crate) fn report_host_task(&self, number: u64, report: &HostTaskReport) -> Result<()> {
        self.call_with("POST", &format!("/host_tasks/{number}"), report)
    }

    fn address(&self) -> &str {
        &self.endpoint.address
    }

    fn request(&self, method: &str, path: &str, body: Body) -> Result<Request<Body>> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.prefix));
        let request = request.header(header::HOST, self.address()).header(KEY_HEADER, &self.key);
        let request =
            self.project.iter().fold(request, |request, name| request.header(PROJECT_HEADER, name.as_str()));
        request
            .body(body)
            .map_err(|error| Error::failed(format!("cannot make a request with that key: {error}")))
    }

    /// Sends all of `source`, and returns the whole answer.
    pub(super) fn send_all(
        &self,
        method: &str,
        path: &str,
        what: &str,
        source: impl Read,
    ) -> Result<Vec<u8>> {
        self.read_all(Connection::to(&self.endpoint)?.upload(
            self.request(method, path, Body::empty())?,
            what,
            source,
        )?)
    }

    pub(super) fn send(&self, method: &str, path: &str, body: Body) -> Result<Download> {
        Connection::to(&self.endpoint)?.send(self.request(method, path, body)?)
    }

    fn read_all(&self, mut answer: Download) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        answer.read_to_end(&mut bytes).map_err(|error| lost(self.address(), error))?;
        Ok(bytes)
    }

    pub(super) fn call<T: DeserializeOwned>(&self, method: &str, path: &str) -> Result<T> {
        decode(&self.read_all(self.send(method, path, Body::empty())?)?)
    }

    pub(super) fn call_with<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        decode(&self.read_all(self.send(method, path, json(body)?)?)?)
    }

    fn upgrade(&self, path: &str) -> Result<Tunnel> {
        let mut request = self.request("GET", path, Body::empty())?;
        request.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        request.headers_mut().insert(header::UPGRADE, HeaderValue::from_static(TUNNEL_PROTOCOL));
        Connection::to(&self.endpoint)?.upgrade(request)
    }
}

fn json(body: &impl Serialize) -> Result<Body> {
    serde_json::to_vec(body).map(Body::from).map_err(Error::failed)
}

/// A pair for each field that is set, and for each item of a list.
pub(super) fn query_of(fields: &impl Serialize) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    let fields = serde_json::to_value(fields).expect("plain data always encodes");
    for (name, value) in fields.as_object().into_iter().flatten() {
        for item in value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice)
            .iter()
            .filter(|item| !item.is_null())
        {
            query.append_pair(name, &item.as_str().map_or_else(|| item.to_string(), str::to_owned));
        }
    }
    query.finish()
}

pub(super) fn decode<T: DeserializeOwned>(answer: &[u8]) -> Result<T> {
    serde_json::from_slice(answer)
        .map_err(|error| Error::failed(format!("the daemon's answer makes no sense: {error}")))
}

/// Only the slash in a checkpoint's name needs escaping.
fn path(sandbox: &str, rest: &str) -> Result<String> {
    let possible = sandbox.starts_with(|c: char| c.is_ascii_alphanumeric())
        && sandbox.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:".contains(c));
    ensure!(possible, Error::no_sandbox(sandbox));
    Ok(format!("/sandboxes/{}{rest}", sandbox.replace('/', "%2F")))
}

fn template_path(reference: &str, rest: &str) -> Result<String> {
    forkling_engine::split_template(reference)?;
    Ok(format!("/templates/{}{rest}", reference.replace('/', "%2F")))
}

//! The tools for a guest's interpreter and files.

use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use forkling_protocol::client::{self, Output};
use forkling_protocol::frame::Kind;
use forkling_protocol::stream::{DataReader, DataWriter, read_frame};
use forkling_protocol::{Eval, MAX_RESULT, Notebook, Reply, Request, TreeOperation};
use forkling_server::{Client, Tunnel};
use rmcp::model::{CallToolResult, ContentBlock};
use rustix::fs::FileType;
use serde::Deserialize;

use super::arguments::{Evaluate, File, WriteFile};
use super::call::{Call, said};
use super::commands::TIMEOUT_SECONDS;
use super::texts::MAX_OUTPUT;
use crate::guest::notify;

const MAX_IMAGE: u64 = 8 << 20;
const MAX_RESULTS: usize = 20;

/// The formats of a result that a model can use.
#[derive(Deserialize)]
struct Shown {
    text: Option<String>,
    png: Option<String>,
    jpeg: Option<String>,
}

pub fn evaluate(call: &Call, cell: Evaluate) -> Result<CallToolResult> {
    let Evaluate { sandbox, code, timeout_seconds } = cell;
    let id = Some(RandomState::new().hash_one(&code));
    let limit = Duration::from_secs(timeout_seconds.unwrap_or(TIMEOUT_SECONDS).into());
    call.session.with_agent(&call.find(&sandbox)?, |connect| {
        let mut stream = connect()?;
        call.cancellation.check()?;
        let eval = Eval { code, id, notebook: Some(Notebook::default()), ..Eval::default() };
        client::send(&mut stream, Request::Eval(eval))?;
        let interrupt = || notify(connect, Request::Interrupt { context: None, id });
        call.cancellation.supervise(&stream, limit, interrupt, || follow_cell(call, &stream))
    })
}

fn follow_cell(call: &Call, mut stream: &Tunnel) -> Result<CallToolResult> {
    let text = |words| call.text(words);
    let mut output = Output::new(MAX_OUTPUT);
    let mut results = Vec::new();
    let mut pending = Vec::new();
    let mut left_out = 0;
    let error = loop {
        let frame = read_frame(&mut stream)?;
        match frame.kind {
            Kind::DATA if pending.len() + frame.payload.len() > MAX_RESULT => bail!("a result is too large"),
            Kind::DATA => pending.extend(frame.payload),
            Kind::END => match serde_json::from_slice(&std::mem::take(&mut pending))? {
                Shown { .. } if results.len() >= MAX_RESULTS => left_out += 1,
                Shown { png: Some(image), .. } => results.push(ContentBlock::image(image, "image/png")),
                Shown { jpeg: Some(image), .. } => results.push(ContentBlock::image(image, "image/jpeg")),
                Shown { text: words, .. } => results.extend(words.map(text)),
            },
            _ => match client::understand(&frame, &mut |event| call.collect(&mut output, event))? {
                Some(Reply::Evaluated(evaluation)) => break evaluation.error,
                _ => continue,
            },
        }
    };
    let has_failed = error.is_some();
    results.extend((left_out > 0).then(|| text(format!("[{left_out} more results left out]"))));
    results.extend(error.map(|error| text(error.traceback)));
    Ok(call.outcome(output, results, has_failed))
}

/// A path in a sandbox that is in the model's reach.
struct Place {
    client: Client,
    sandbox: String,
    path: String,
}

impl Place {
    /// A relative path starts where commands run: in the image's working folder while that exists, else in root's home.
    fn find(call: &Call, File { sandbox, path }: File) -> Result<Self> {
        let sandbox = call.find(&sandbox)?;
        let mut place = Self { client: call.session.client()?, sandbox, path };
        ensure!(!place.path.is_empty(), "the path is empty");
        if !place.path.starts_with(['/', '~'])
            && let Some(folder) = place.working_folder()?
        {
            place.path = format!("{}/{}", folder.trim_end_matches('/'), place.path);
        }
        Ok(place)
    }

    fn working_folder(&self) -> Result<Option<String>> {
        let Some(folder) = client::defaults(self.connect()?)?.workdir else { return Ok(None) };
        let details = client::describe(self.connect()?, &folder)?;
        Ok(details.filter(|details| FileType::from_raw_mode(details.mode).is_dir()).map(|_| folder))
    }

    fn connect(&self) -> Result<Tunnel> {
        Ok(self.client.connect(&self.sandbox)?)
    }

    fn open(&self, operation: TreeOperation) -> Result<Tunnel> {
        Ok(client::open(self.connect()?, &self.path, operation)?)
    }
}

pub fn read_file(call: &Call, file: File) -> Result<CallToolResult> {
    let mut bytes = Vec::new();
    let stream = Place::find(call, file)?.open(TreeOperation::Download)?;
    let len = DataReader::new(stream, drop).take(MAX_IMAGE + 1).read_to_end(&mut bytes)?;
    let most_mib = MAX_IMAGE >> 20;
    ensure!(len as u64 <= MAX_IMAGE, "the file has over {most_mib} MiB; read a part of it with `run`");
    let unfit = "the file is neither UTF-8 text nor an image; look at it with `run`";
    let content = match &bytes[..] {
        [0x89, b'P', b'N', b'G', ..] => ContentBlock::image(BASE64_STANDARD.encode(bytes), "image/png"),
        [0xff, 0xd8, 0xff, ..] => ContentBlock::image(BASE64_STANDARD.encode(bytes), "image/jpeg"),
        _ => call.text(String::from_utf8(bytes).context(unfit)?),
    };
    Ok(CallToolResult::success(vec![content]))
}

pub fn write_file(call: &Call, WriteFile { sandbox, path, content }: WriteFile) -> Result<CallToolResult> {
    let place = Place::find(call, File { sandbox, path })?;
    if let Some((folder, _)) = place.path.rsplit_once('/').filter(|(folder, _)| !folder.is_empty()) {
        client::make_folder(place.connect()?, folder)?;
    }
    let mut stream = place.open(TreeOperation::Replace { mode: None })?;
    let mut data = DataWriter::new(&stream);
    data.write_all(content.as_bytes())?;
    // The file is replaced only once its data is finished.
    call.cancellation.check()?;
    data.finish()?;
    client::receive(&mut stream, |_| {})?;
    Ok(said(format!("wrote {} bytes", content.len())))
}

pub fn list_files(call: &Call, folder: File) -> Result<CallToolResult> {
    let mut stream = Place::find(call, folder)?.open(TreeOperation::Walk { depth: 1 })?;
    let mut lines = Vec::new();
    let mut length = 0;
    while let Reply::Details(entry) = client::receive(&mut stream, |_| {})? {
        let name = entry.path.rsplit('/').next().unwrap_or_default();
        let line = match (entry.link_target, FileType::from_raw_mode(entry.mode)) {
            (Some(target), _) => format!("{name} -> {target}"),
            (None, FileType::Directory) => format!("{name}/"),
            (None, _) => format!("{name} ({} bytes)", entry.size),
        };
        length += line.len() + 1;
        ensure!(length <= MAX_OUTPUT, "the folder has too many entries; list a part of it with `run`");
        lines.push(line);
    }
    Ok(call.said(if lines.is_empty() { "the folder is empty".to_owned() } else { lines.join("\n") }))
}

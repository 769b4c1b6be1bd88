//! What an agent of version 1 is sent, and what its client gets back.

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use forkling_protocol::frame::Kind;
use forkling_protocol::stream::{DataReader, read_frame, write_frame};
use forkling_protocol::{Command, JobRequest, Request, TreeOperation, TreeRequest, client, version_1};
use serde_json::{Value, json};

/// Returns the request as the agent sees it, and the client's data if the agent answers with `pieces`.
fn adapt(request: Request, pieces: &[&str]) -> (Value, String) {
    let (mut client, mut to_client) = UnixStream::pair().unwrap();
    let (mut agent, mut to_agent) = UnixStream::pair().unwrap();
    client::send(&mut client, request).unwrap();
    for piece in pieces {
        write_frame(&mut agent, Kind::DATA, piece.as_bytes()).unwrap();
    }
    write_frame(&mut agent, Kind::END, &[]).unwrap();
    agent.shutdown(Shutdown::Write).unwrap();
    version_1::begin(&mut to_client, &mut to_agent, || Ok(Some("/app".into()))).unwrap();
    std::io::copy(&mut to_agent, &mut to_client).unwrap();

    let mut data = String::new();
    DataReader::new(client, drop).read_to_string(&mut data).unwrap();
    (read_frame(&mut agent).unwrap().message::<Value>().unwrap()["request"].take(), data)
}

fn on_file(operation: TreeOperation) -> Request {
    Request::Tree(TreeRequest::as_root("a", operation))
}

#[test]
fn copies_go_to_the_request_that_had_them() {
    for (operation, old) in [
        (TreeOperation::Pack, json!({ "type": "pack" })),
        (TreeOperation::Unpack { name: Some("b".into()) }, json!({ "type": "unpack", "name": "b" })),
        (TreeOperation::Replace { mode: Some(1) }, json!({ "type": "write", "mode": 1 })),
    ] {
        let expected = json!({ "type": "file", "path": "a", "user": "0", "operation": old });
        assert_eq!(adapt(on_file(operation), &[]).0, expected);
    }
}

#[test]
fn a_download_starts_at_any_offset() {
    for offset in 0..8 {
        let (request, data) = adapt(on_file(TreeOperation::DownloadFrom { offset }), &["abc", "def"]);
        assert_eq!(request["operation"], json!({ "type": "download" }));
        assert_eq!(data, "abcdef".get(usize::try_from(offset).unwrap()..).unwrap_or(""));
    }
}

#[test]
fn only_a_relative_folder_is_looked_for_in_the_images() {
    for (cwd, sent) in [("src", "/app/src"), ("/src", "/src"), ("~/src", "~/src")] {
        let command = Command { cwd: Some(cwd.into()), ..Command::default() };
        let start = Request::Job(JobRequest::Start { command, base_env: Default::default(), tag: None });
        assert_eq!(adapt(start, &[]).0["command"]["cwd"], sent);
    }
}

//! The URL of an ADD.

use std::fs;

use forkling_sources::Digest;
use forkling_sources::registry::Download;
use tempfile::TempDir;

use crate::assert_fails;
use crate::support::server::serve;

#[test]
fn a_download_is_checked_at_each_redirect_and_against_its_checksum_and_limit() {
    let closed = serve(|_| ("200 OK".into(), b"private".into()));
    let open = serve(move |request| match &*request.target {
        "/file" => ("200 OK".into(), b"text".into()),
        "/moved" => ("302 Moved\r\nlocation: /file".into(), Vec::new()),
        "/away" => (format!("302 Moved\r\nlocation: http://{closed}/"), Vec::new()),
        _ => ("404 No".into(), Vec::new()),
    });
    let content = TempDir::new().unwrap();
    let get = |path: &str, checksum, limit| {
        let may_reach = &|_: &str, address: std::net::SocketAddr| address.to_string() == open;
        Download { url: &format!("http://{open}/{path}"), checksum, limit, may_reach }.run(content.path())
    };
    assert_fails(get("away", None, 99), "is not a public address");
    assert_fails(get("none", None, 99), "answered 404");
    assert_fails(get("file", None, 3), "limit");
    assert_fails(get("file", Some(Digest::of(b"other")), 99), &Digest::of(b"other").to_string());
    let digest = get("moved", None, 99).unwrap();
    assert_eq!(fs::read(Download::path(content.path(), &digest)).unwrap(), b"text");
    assert_eq!(get("none", Some(digest), 99).unwrap(), digest, "a known checksum needs no request");
}

//! An HTTP server on loopback, for what a real registry cannot be made to do.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::thread;

pub struct Request {
    pub target: String,
    pub body: String,
    lines: Vec<String>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.lines.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// Answers each request with a status, perhaps more header lines, and a body. Returns its host and port.
pub fn serve(answer: impl Fn(&Request) -> (String, Vec<u8>) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            let mut reader = BufReader::new(&stream);
            // A client tries TLS first.
            if !reader.fill_buf().unwrap().first().is_some_and(u8::is_ascii_uppercase) {
                continue;
            }
            let lines: Vec<_> =
                (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let target = lines[0].split(' ').nth(1).unwrap().to_owned();
            let mut request = Request { target, body: String::new(), lines };
            let length = request.header("content-length").map_or(0, |length| length.parse().unwrap());
            request.body = io::read_to_string(reader.take(length)).unwrap();
            let (mut status, body) = answer(&request);
            if !status.contains("content-length") {
                status += &format!("\r\ncontent-length: {}", body.len());
            }
            let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n");
            (&stream).write_all(&[head.into_bytes(), body].concat()).unwrap();
        }
    });
    host
}

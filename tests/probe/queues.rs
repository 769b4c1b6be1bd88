//! A crowd of requests for one busy sandbox.

use std::io::{Read, Write};
use std::net::TcpStream;

use forkling_engine::{CreateOptions, ErrorKind, PROBE_TEMPLATE, State};
use forkling_server::Client;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::common::{Forkling, eventually, process_status, signal};
use crate::inside::beside_the_workers;
use crate::twin::{MIB, Twin};

const LIMIT: usize = 1024;

/// Sends a request without waiting for its answer. `line` is its method and path.
fn send(client: &Client, line: &str, headers: &str) -> TcpStream {
    let mut stream = TcpStream::connect(client.status().url.trim_start_matches("http://")).unwrap();
    let key = client.key();
    let head = format!("{line} HTTP/1.1\r\nx-api-key: {key}\r\nconnection: close\r\n{headers}\r\n");
    stream.write_all(head.as_bytes()).unwrap();
    stream
}

fn answer(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

fn await_queued(client: &Client, count: usize) {
    let line = format!("forkling_queued_requests {count}\n");
    eventually(&line, || answer(send(client, "GET /metrics", "")).contains(&line));
}

fn threads(client: &Client) -> usize {
    process_status(client.status().pid, "Threads").unwrap().parse().unwrap()
}

/// Starts the sandbox `busy` and freezes its worker, so that a pause does not end. Returns its id and the worker's pid.
fn frozen_sandbox(client: &Client) -> (String, i32) {
    let mut options = CreateOptions::default();
    options.template = PROBE_TEMPLATE.into();
    options.name = Some("busy".into());
    options.shape.memory_bytes = 128 * MIB;
    let id = client.create(&options).unwrap().id.to_string();
    let worker = client.inspect(&id).unwrap().worker.unwrap().pid;
    signal(worker, Signal::STOP);
    eventually("the worker froze", || process_status(worker, "State").as_deref() == Some("T"));
    (id, worker)
}

#[test]
fn requests_for_a_pausing_sandbox_hold_no_threads_and_too_many_get_429() {
    beside_the_workers(|| {
        let files = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).unwrap();
        let forkling = Forkling::for_probes("queue");
        let client = &forkling.serve(&[]);
        let mut other = Twin::create(client, 128 * MIB);
        let (id, worker) = frozen_sandbox(client);
        let threads_before = threads(client);

        // More than the daemon has threads, by name and by id, through both APIs.
        let pauses = ["POST /forkling/v1/sandboxes/busy/pause".into(), format!("POST /sandboxes/{id}/pause")];
        let resumes =
            [format!("POST /forkling/v1/sandboxes/{id}/resume"), "POST /sandboxes/busy/connect".into()];
        let mut waiting = Vec::new();
        for lines in [&pauses, &resumes] {
            for line in lines.iter().cycle().take(300) {
                waiting.push(send(client, line, ""));
            }
            await_queued(client, waiting.len());
        }
        let fork = |_| send(client, "POST /forkling/v1/sandboxes/busy/fork", "");
        let impatient = Vec::from_iter((waiting.len()..LIMIT).map(fork));
        await_queued(client, LIMIT);
        assert!(threads(client) < threads_before + 50, "{} threads", threads(client));

        other.fork(client, 1)[0].ping(client);
        client.pause(&other.id).unwrap();
        other.ping(client);
        assert_eq!(client.inspect("busy").unwrap().state, State::Running);

        assert_eq!(client.resume("busy").unwrap_err().kind(), ErrorKind::Exhausted);
        assert_eq!(client.console(&id).unwrap_err().kind(), ErrorKind::Exhausted);
        let to_a_port = format!("e2b-sandbox-id: {id}\r\ne2b-sandbox-port: 80\r\n");
        for (line, headers) in [(pauses[0].as_str(), ""), (&pauses[1], ""), ("GET /", &to_a_port)] {
            let refusal = answer(send(client, line, headers));
            for part in ["HTTP/1.1 429", "retry-after: 1\r\n", r#""code":429"#] {
                assert!(refusal.contains(part), "{line}: {refusal}");
            }
        }

        drop(impatient);
        await_queued(client, waiting.len());
        signal(worker, Signal::CONT);
        for stream in waiting {
            let text = answer(stream);
            assert!(text.starts_with("HTTP/1.1 20"), "{text}");
        }
        await_queued(client, 0);
        assert_eq!(client.list().unwrap().len(), 3, "a fork whose client had hung up was made");
    });
}

#[test]
fn a_removal_passes_the_queue_and_those_in_it_learn_of_it() {
    beside_the_workers(|| {
        let forkling = Forkling::for_probes("queue-removal");
        let client = &forkling.serve(&[]);
        frozen_sandbox(client);
        let waiting = [(); 20].map(|()| send(client, "POST /forkling/v1/sandboxes/busy/pause", ""));
        await_queued(client, waiting.len());
        client.remove("busy").unwrap();
        for stream in waiting {
            let text = answer(stream);
            assert!(!text.starts_with("HTTP/1.1 20") && text.contains("sandbox busy"), "{text}");
        }
        assert!(client.list().unwrap().is_empty());
    });
}

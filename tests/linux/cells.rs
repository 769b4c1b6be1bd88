//! Which cells run when their callers leave, spoken to the agent in its own protocol.

use std::net::Shutdown;

use forkling_protocol::{Eval, Notebook, Reply, Request, client};
use forkling_server::Tunnel;

use crate::shared::{FORKLING, Sandbox, share};

fn connect(sandbox: &Sandbox) -> Tunnel {
    FORKLING.client().connect(&sandbox.0).unwrap()
}

/// Sends a cell that adds `name` to the list `ran` once `first` is done.
fn send_cell(sandbox: &Sandbox, name: &str, first: &str, id: Option<u64>) -> Tunnel {
    let mut stream = connect(sandbox);
    let code = format!("{first}\nran.append({name:?})");
    let eval = Eval { code, id, notebook: Some(Notebook::default()), ..Eval::default() };
    client::send(&mut stream, Request::Eval(eval)).unwrap();
    stream
}

/// Returns once a cell is running that ends only on [`release`].
fn occupy(sandbox: &Sandbox, name: &str) -> Tunnel {
    let mut stream = send_cell(sandbox, name, "open('/tmp/gate').read()", None);
    assert!(matches!(client::receive(&mut stream, |_| {}), Ok(Reply::Began { .. })));
    stream
}

fn release(sandbox: &Sandbox) {
    sandbox.sh("echo > /tmp/gate");
}

#[test]
#[ignore = "slow"]
fn a_waiting_cell_runs_only_if_its_caller_is_still_there() {
    let _share = share();
    let sandbox = Sandbox::base();
    sandbox.eval("import os; os.mkfifo('/tmp/gate'); ran = []");

    // No interrupt is sent, as if it were late.
    let _running = occupy(&sandbox, "first");
    let mut abandoned = send_cell(&sandbox, "abandoned", "", None);
    let _patient = send_cell(&sandbox, "patient", "", None);
    abandoned.shutdown(Shutdown::Write).unwrap();
    release(&sandbox);
    assert!(client::receive(&mut abandoned, |_| {}).is_err(), "the abandoned cell was answered");
    assert_eq!(sandbox.eval("ran"), "['first', 'patient']");

    client::perform(connect(&sandbox), Request::Interrupt { context: None, id: Some(7) }).unwrap();
    let answer = client::receive(&mut send_cell(&sandbox, "overtaken", "", Some(7)), |_| {}).unwrap();
    let Reply::Evaluated(evaluation) = answer else { panic!("{answer:?}") };
    assert_eq!(evaluation.error.unwrap().name, "KeyboardInterrupt");

    let _running = occupy(&sandbox, "paused");
    let _cut_off = send_cell(&sandbox, "cut off", "", None);
    // A later request has been answered, so the cell has reached the guest.
    sandbox.sh("true");
    sandbox.pause();
    release(&sandbox);
    assert_eq!(sandbox.eval("ran"), "['first', 'patient', 'paused']");
}

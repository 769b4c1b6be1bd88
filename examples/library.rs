//! Forkling as a library: checkpoint a sandbox, break something, see what changed, and go back.
//!
//! It needs a KVM that runs Linux, and `forkling setup` first. Then: `cargo run --example library`.

use anyhow::Result;
use forkling_engine::{Cache, CheckpointOptions, Config, DiffOptions, Engine, Home};
use forkling_protocol::{Command, client};

fn sh(engine: &Engine, sandbox: &str, script: &str) -> Result<String> {
    let command = Command { argv: ["sh", "-c", script].map(String::from).to_vec(), ..Command::default() };
    let mut output = client::Output::new(4096);
    client::run(engine.connect(sandbox)?, command, |event| output.add(event))?;
    Ok(output.text().concat())
}

fn main() -> Result<()> {
    // Each sandbox runs in a new process of this same program.
    forkling_engine::run_worker_if_asked();
    let home = tempfile::tempdir()?;
    let engine = Engine::open(Config::new(Home::new(home.path())?, Cache::from_env()?))?;

    let sandbox = engine.create(engine.options_for("base")?)?.id.to_string();
    sh(&engine, &sandbox, "echo precious > /root/notes")?;
    let before = engine.checkpoint(&sandbox, CheckpointOptions::default())?.id;
    sh(&engine, &sandbox, "rm /root/notes")?;

    let mut options = DiffOptions::default();
    options.paths.push("/root".into());
    for file in engine.diff(&before, &sandbox, &options)?.files {
        println!("{:?}: {}", file.change, file.path);
    }

    engine.rollback(&sandbox, &before)?;
    print!("after the rollback: {}", sh(&engine, &sandbox, "cat /root/notes")?);
    Ok(())
}

//! What the guests are asked to do. Every answer is checked.

use anyhow::{Result, ensure};
use forkling_protocol::Command;
use forkling_protocol::client::{self, Output};

use super::side::Side;
use crate::clock::phase;
use crate::subject::Stream;

const ROWS: u64 = 100_000;

/// Changes the dataframe, and grows the heap with objects that stay.
pub const STEP: &str = "step += 1; df['n'] += 1; kept.append({str(i): [i, step] for i in range(300)}); \
    kept.append(df.head(2000).groupby('group')['n'].sum())\nstep";

/// Runs `code` in the guest's interpreter, and returns the value of its last expression.
pub fn eval(agent: impl Stream, code: &str) -> Result<Option<String>> {
    let evaluation = client::eval(agent, code, |_| {})?;
    ensure!(evaluation.error.is_none(), "Python failed: {:?}", evaluation.error);
    Ok(evaluation.value)
}

/// Runs a command that must succeed, and returns the end of its output.
pub fn run(agent: impl Stream, argv: &[impl AsRef<str>]) -> Result<String> {
    let argv = argv.iter().map(|word| word.as_ref().to_owned()).collect();
    let mut output = Output::new(4096);
    let exit = client::run(agent, Command { argv, ..Command::default() }, |event| output.add(event))?;
    let [stdout, stderr] = output.text();
    ensure!(exit.code == Some(0), "the command must exit with 0, and ended with {exit:?}: {stderr}");
    Ok(stdout)
}

fn expect(side: &mut dyn Side, guest: &str, code: &str, expected: u64) -> Result<()> {
    let value = phase("answer", || eval(side.agent(guest)?, code))?;
    ensure!(value == Some(expected.to_string()), "Python answered {value:?} to `{code}`, not {expected}");
    Ok(())
}

/// A new guest that holds the dataframe.
pub fn with_dataframe(side: &mut dyn Side) -> Result<String> {
    let guest = side.create()?;
    let code = format!(
        "import pandas; df = pandas.DataFrame({{'n': range({ROWS})}}); df['group'] = df.n % 7; step = 0; kept = []"
    );
    eval(side.agent(&guest)?, &code)?;
    answer(side, &guest, 0)?;
    Ok(guest)
}

/// Asks for a number that only the dataframe knows, after `steps` of work.
pub fn answer(side: &mut dyn Side, guest: &str, steps: u64) -> Result<()> {
    expect(side, guest, "int(df['n'].iloc[-1])", ROWS - 1 + steps)
}

/// Asks the same of a new guest, which has no dataframe and so makes a small one first.
pub fn first_answer(side: &mut dyn Side, guest: &str) -> Result<()> {
    expect(side, guest, "import pandas; int(pandas.DataFrame({'n': range(100)})['n'].iloc[-1])", 99)
}

/// Does the guest's step of work with this `number`, counted from 1.
pub fn step(side: &mut dyn Side, guest: &str, number: u64) -> Result<()> {
    expect(side, guest, STEP, number)
}

/// Has the guest append a block to a file and sync it, `count` times.
pub fn synced_appends(side: &mut dyn Side, guest: &str, count: u64) -> Result<()> {
    let code = format!(
        "import os\nfile = os.open('/var/tmp/log', os.O_WRONLY | os.O_CREAT | os.O_APPEND)\nwritten = 0\n\
         for _ in range({count}):\n    written += os.write(file, b'x' * 4096)\n    os.fsync(file)\n\
         os.close(file)\nwritten"
    );
    expect(side, guest, &code, count * 4096)
}

/// Starts another Python, which imports pandas, fills memory, and writes and reads files.
pub fn heavy_work(side: &mut dyn Side, guest: &str) -> Result<()> {
    let output = phase("answer", || run(side.agent(guest)?, &["python3", "-c", include_str!("work.py")]))?;
    let pages: u64 = (256 << 20) / 4096;
    let expected = format!("{} {}", 512 * pages * (pages - 1) / 2, 64 << 20);
    ensure!(output.trim() == expected, "the work printed {output:?}, not {expected:?}");
    Ok(())
}

//! Talks to a language model that does not fit its memory.

mod arguments;
mod figures;
mod progress;
mod session;

use anyhow::{Context, Result};
use arguments::Arguments;
use clap::Parser;
use flextensor_examples::text::Message;
use rustyline::error::ReadlineError;
use session::Session;
use std::io::{IsTerminal, Write};
use std::sync::atomic::Ordering::Relaxed;

const SAMPLE: &str = "Why is the sky blue?";
/// The most tokens of an answer that nobody has typed or piped a question for.
const SHORT_ANSWER: usize = 64;

fn main() -> Result<()> {
    // On recent GPUs libtorch prefers cuDNN's attention, which spends 45 ms on a new graph for each length of the cache.
    // SAFETY: the only other threads are libtorch's, which are idle.
    unsafe { std::env::set_var("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1") };
    let arguments = Arguments::parse();
    let (is_asked, is_terminal) =
        (arguments.prompt.is_some() || arguments.prompt_tokens.is_some(), std::io::stdin().is_terminal());
    let piped = (!is_asked && !is_terminal).then(|| std::io::read_to_string(std::io::stdin())).transpose();
    let piped = piped.context("cannot read the question from standard input")?;
    let piped = piped
        .map(|text| text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n"))
        .filter(|text| !text.is_empty());

    let mut session = Session::open(&arguments)?;
    let mut messages = Vec::from_iter(arguments.system.clone().map(|content| Message { role: "system", content }));
    if is_terminal && !is_asked && !arguments.json {
        converse(&mut session, messages, arguments.new_tokens.unwrap_or(usize::MAX))?;
    } else {
        let most = arguments.new_tokens.unwrap_or(if piped.is_some() { usize::MAX } else { SHORT_ANSWER });
        let content = piped.or(arguments.prompt.clone()).unwrap_or_else(|| SAMPLE.into());
        messages.push(Message { role: "user", content });
        let prompt = session.prompt(&messages)?;
        session.answer(prompt, most)?;
    }
    session.close()
}

fn converse(session: &mut Session, mut messages: Vec<Message>, most: usize) -> Result<()> {
    let (mut editor, start) = (rustyline::DefaultEditor::new()?, messages.len());
    ctrlc::set_handler(|| session::IS_STOPPED.store(true, Relaxed))?;
    writeln!(std::io::stderr(), "Ctrl-C stops an answer, /new starts over, and Ctrl-D quits.")?;
    loop {
        let line = match editor.readline("> ") {
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => continue,
            line => line?,
        };
        editor.add_history_entry(&line)?;
        match line.trim() {
            "" => {}
            "/new" => messages.truncate(start),
            question => {
                let asked = [&messages[..], &[Message { role: "user", content: question.into() }]].concat();
                match session.prompt(&asked) {
                    Ok(prompt) => {
                        messages = asked;
                        messages.push(Message { role: "assistant", content: session.answer(prompt, most)? });
                    }
                    Err(error) => writeln!(std::io::stderr(), "{error:#}; /new starts over")?,
                }
            }
        }
    }
}

//! `llama` with text: piped, in a terminal, sampled, and with a draft.

use crate::models::*;
use flextensor_examples::text::{Message, Text};
use rustix::pty::{self, OpenptFlags};
use serde_json::{Value, json};
use std::fs::File;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use tch::Kind;
use tempfile::TempDir;

const TEMPLATE: &str = "{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('the system comes first') }}{% endif %}
    {% set said = message.content.strip() %}
{{ bos_token + message.role[0].upper() + said }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}A{% endif %}";

/// A model whose tokens are single bytes, so that most of them are only part of a character.
fn chatty(context: usize) -> TempDir {
    let model = random_llama(
        json!({ "vocab_size": 257, "num_hidden_layers": 4, "max_position_embeddings": context }),
        Kind::Float,
    );
    let is_shown = |byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let letter =
        |byte: u32| if is_shown(&byte) { byte } else { 256 + (0..byte).filter(|it| !is_shown(it)).count() as u32 };
    let vocabulary: serde_json::Map<_, _> =
        (0..256).map(|byte| (char::from_u32(letter(byte)).unwrap().into(), byte.into())).collect();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true });
    let start = json!({ "id": 256, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [start], "pre_tokenizer": bytes, "decoder": bytes,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    });
    write(&model, "tokenizer.json", tokenizer);
    write(&model, "tokenizer_config.json", json!({ "chat_template": TEMPLATE, "bos_token": { "content": "<s>" } }));
    model
}

fn write(model: &TempDir, name: &str, json: Value) {
    std::fs::write(model.path().join(name), json.to_string()).unwrap();
}

fn command(model: &TempDir, flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_llama"));
    command.env("OMP_NUM_THREADS", "1").args(["--budget", "50% of weights", "--model"]).arg(model.path()).args(flags);
    command
}

/// Standard output, which must be valid UTF-8, and standard error.
fn ask(model: &TempDir, flags: &[&str], question: &str) -> (String, String) {
    let mut child =
        command(model, flags).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(question.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_checkpoints_own_template_is_used_and_a_split_character_waits_for_its_rest() {
    let (model, say) = (chatty(64), |role, content: &str| Message { role, content: content.into() });
    let text = Text::read(model.path()).unwrap();
    assert_eq!(
        text.render(&[say("system", " Be {{ brief }}. "), say("user", "Hi")]).unwrap(),
        "<s>SBe {{ brief }}.\n<s>UHi\n<s>A"
    );
    assert_eq!(text.encode(&[say("user", "é")]).unwrap(), [256, 85, 0xc3, 0xa9, 10, 256, 65]);
    assert!(
        format!("{:#}", text.render(&[say("user", ""), say("system", "")]).unwrap_err())
            .contains("the system comes first")
    );
    assert_eq!([2, 3, 4].map(|count| text.decode(&[0x61, 0xe2, 0x82, 0xac][..count]).unwrap()), ["a", "a", "a€"]);
    std::fs::write(model.path().join("chat_template.jinja"), "\u{feff}{{ messages | length }}\r\n!").unwrap();
    assert_eq!(Text::read(model.path()).unwrap().render(&[say("user", "")]).unwrap(), "1\n!");
}

#[test]
fn piped_input_is_one_question_and_no_input_is_the_sample_question() {
    let model = chatty(100);
    let (answer, notes) = ask(&model, &["--report"], "\u{feff}Why is the sky blue?\r\n");
    assert!(notes.contains("filled the model's context of 100") && notes.contains("streamed"), "{notes}");
    let (sample, notes) = ask(&model, &[], "");
    assert!(
        sample.len() > 1
            && answer.starts_with(sample.trim_end())
            && notes.contains("64 written")
            && !notes.contains("streamed")
    );
    assert_ne!(ask(&model, &["--system", "Rhyme."], "").0, sample);
    assert!(ask(&model, &[], &"long ".repeat(30)).1.contains("outgrows the model's context of 100"));
}

#[test]
fn sampling_follows_the_generation_config_the_flags_and_the_seed_but_json_stays_greedy() {
    let model = chatty(100);
    let answer = |flags: &[&str]| ask(&model, &[&["--new-tokens", "24"], flags].concat(), "").0;
    let tokens = || serde_json::from_str::<Value>(&answer(&["--json"])).unwrap()["tokens"].clone();
    let (greedy, greedy_tokens) = (answer(&[]), tokens());
    write(&model, "generation_config.json", json!({ "do_sample": true, "temperature": 3.0 }));
    let sampled = answer(&["--seed", "1"]);
    assert!(sampled == answer(&["--seed", "1"]) && sampled != answer(&["--seed", "2"]) && sampled != greedy);
    assert!(
        answer(&["--temperature", "0"]) == greedy && answer(&["--top-p", "0"]) == greedy && tokens() == greedy_tokens
    );
    write(&model, "generation_config.json", json!({ "eos_token_id": [greedy_tokens[0]] }));
    assert_eq!(answer(&[]), "\n");
    write(&model, "generation_config.json", json!({ "num_beams": 4 }));
    assert!(ask(&model, &[], "").1.contains("num_beams is not implemented"));
}

#[test]
fn a_draft_changes_no_token_and_counts_against_the_budget() {
    let (model, other) = (
        random_llama(json!({}), Kind::Float),
        random_llama(json!({ "num_hidden_layers": 1, "vocab_size": 300 }), Kind::Float),
    );
    let run = |budget: &str, draft: Option<&TempDir>| {
        let mut flags = vec!["--budget", budget, "--prompt-tokens", "5", "--new-tokens", "7"];
        flags.extend(draft.into_iter().flat_map(|draft| ["--draft", draft.path().to_str().unwrap()]));
        run(env!("CARGO_BIN_EXE_llama"), &model, &flags)
    };
    let [plain, alike, unlike] =
        [("none", None), ("3MiB", Some(&model)), ("1MiB", Some(&other))].map(|(a, b)| run(a, b).unwrap());
    assert!(alike["tokens"] == plain["tokens"] && unlike["tokens"] == plain["tokens"]);
    assert!(
        alike["accepted_tokens"] == alike["proposed_tokens"]
            && unlike["accepted_tokens"].as_u64() < unlike["proposed_tokens"].as_u64()
    );
    assert!(alike["accepted_tokens"].as_u64() >= Some(2) && alike["budget_bytes"].as_u64() < Some(1 << 20));
    assert!(run("1MiB", Some(&model)).unwrap_err().contains("the draft takes"));
}

#[test]
fn a_terminal_holds_a_conversation_whose_answers_can_be_stopped_and_whose_turns_reuse_the_cache() {
    let model = chatty(1_000_000);
    let terminal = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&terminal).unwrap();
    let side =
        File::options().read(true).write(true).open(pty::ptsname(&terminal, []).unwrap().to_str().unwrap()).unwrap();
    let [input, output] = [(); 2].map(|()| side.try_clone().unwrap());
    let mut child = command(&model, &["--temperature", "9", "--seed", "1", "--new-tokens", "2000"])
        .env("TERM", "xterm")
        .stdin(input)
        .stdout(output)
        .stderr(side)
        .spawn()
        .unwrap();
    let mut terminal = File::from(terminal);
    let mut type_and_await = |keys: &str, end: &str| {
        let (mut seen, mut byte) = (Vec::new(), [0]);
        terminal.write_all(keys.as_bytes()).unwrap();
        while seen.is_empty() || !seen.ends_with(end.as_bytes()) {
            terminal.read_exact(&mut byte).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&seen)));
            seen.extend(byte);
        }
        String::from_utf8_lossy(&seen).into_owned()
    };
    // The editor turns bracketed paste on for each line, and off after it.
    let (editing, answering) = ("\x1b[?2004h", "\x1b[?2004l\r\n");
    type_and_await("", editing);
    for question in [&"What? ".repeat(50), "And?"] {
        type_and_await(&format!("{question}!\x7f\r"), answering);
        type_and_await("", "");
        rustix::process::kill_process(rustix::process::Pid::from_child(&child), rustix::process::Signal::INT).unwrap();
        type_and_await("", editing);
    }
    let summary = type_and_await("\x04", " tokens read");
    let read: usize = summary.split_whitespace().nth_back(2).unwrap().parse().unwrap();
    assert!((300..600).contains(&read) && child.wait().unwrap().success(), "{read}");
}

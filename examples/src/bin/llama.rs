//! Generates text with a Llama that does not fit its budget.

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use flextensor::memory::Usage;
use flextensor_examples::fingerprint::Fingerprint;
use flextensor_examples::llama::{Cache, Llama, Shape};
use flextensor_examples::options::{BudgetFlag, Offloading};
use flextensor_examples::{hub, process};
use serde_json::json;
use std::io::Write;
use std::path::Path;
use std::time::Instant;
use tch::Tensor;

/// Generates text, greedily, with a Llama that does not fit its budget.
#[derive(Parser)]
struct Arguments {
    /// A folder with config.json and safetensors, or an id on the Hugging Face Hub
    #[arg(long, value_name = "DIR|HUB_ID", default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    model: String,
    /// A size, "N% of weights", N% of the device, auto, or none for plain tch
    #[arg(long, value_name = "BUDGET", default_value = "25% of weights")]
    budget: BudgetFlag,
    /// What to answer, or to continue if the model has no chat tokens
    #[arg(long, value_name = "TEXT", default_value = "Why is the sky blue?", conflicts_with = "prompt_tokens")]
    prompt: String,
    /// A made-up prompt of this many tokens; needs no tokenizer, and ignores the end of the text
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..=1 << 20))]
    prompt_tokens: Option<i64>,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..))]
    new_tokens: u32,
    /// Run the prompt this many times before generating, and report the median time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    prefills: u32,
    /// Print one JSON object, and no text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    offloading: Offloading,
}

struct Text {
    tokenizer: tokenizers::Tokenizer,
    generated: Vec<u32>,
    printed: usize,
}

impl Text {
    fn new(folder: &Path) -> Result<Self> {
        Ok(Self { tokenizer: hub::tokenizer(folder)?, generated: Vec::new(), printed: 0 })
    }

    fn encode(&self, prompt: &str) -> Result<Vec<i64>> {
        let has = |token| self.tokenizer.token_to_id(token).is_some();
        let text = if has("<|im_start|>") {
            format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
        } else if has("<|eot_id|>") {
            let header = |role| format!("<|start_header_id|>{role}<|end_header_id|>\n\n");
            format!("{}{prompt}<|eot_id|>{}", header("user"), header("assistant"))
        } else {
            prompt.to_owned()
        };
        hub::encode(&self.tokenizer, &text)
    }

    fn print(&mut self, token: i64) -> Result<()> {
        self.generated.push(token as u32);
        let text = self.tokenizer.decode(&self.generated, &Default::default()).map_err(|error| anyhow!("{error}"))?;
        // A token may end in the middle of a character.
        if let Some(new) = text.get(self.printed..).filter(|new| !new.ends_with('\u{fffd}')) {
            write!(std::io::stdout(), "{new}")?;
            self.printed = text.len();
        }
        Ok(std::io::stdout().flush()?)
    }
}

fn main() -> Result<()> {
    // On recent GPUs libtorch prefers cuDNN's attention, which spends 45 ms on a new graph for each length of the cache.
    // SAFETY: the only other threads are libtorch's, which are idle.
    unsafe { std::env::set_var("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1") };
    let arguments = Arguments::parse();
    let needs_text = arguments.prompt_tokens.is_none();
    let folder = hub::locate(&arguments.model, &["config.json", "tokenizer.json"][..1 + usize::from(needs_text)])?;
    let shape = Shape::read(&folder)?;
    let mut text = needs_text.then(|| Text::new(&folder)).transpose()?;
    let prompt = match &text {
        Some(text) => text.encode(&arguments.prompt)?,
        None => (0..arguments.prompt_tokens.unwrap_or(0)).map(|index| index * 37 % 4000 + 100).collect(),
    };
    let highest = *prompt.iter().max().context("the prompt is empty")?;
    ensure!(
        highest < shape.vocab_size,
        "the prompt has the token {highest}, but the vocabulary has only {}",
        shape.vocab_size
    );

    let began = Instant::now();
    let model = arguments.offloading.load(arguments.budget, &folder, shape.kind()?, |vs| Llama::new(vs, &shape))?;
    let (load_s, _no_grad) = (began.elapsed().as_secs_f64(), tch::no_grad_guard());
    let (mut tokens, mut hash, mut cache) = (Vec::new(), Fingerprint::default(), Cache::new());
    let (mut prefills, mut steps, mut first_token_s) = (Vec::new(), Vec::new(), None);
    let mut peak_gpu_bytes = None;
    while tokens.len() < arguments.new_tokens as usize {
        let began = Instant::now();
        let input = Tensor::from_slice(tokens.last_chunk::<1>().map_or(&prompt[..], |last| last)).unsqueeze(0);
        let logits = model.forward(&input.to_device(model.device()), &mut cache);
        let token = logits.argmax(-1, false).int64_value(&[0]);
        if tokens.is_empty() { &mut prefills } else { &mut steps }.push(began.elapsed().as_secs_f64());
        first_token_s = first_token_s.or_else(process::age);
        if prefills.len() < arguments.prefills as usize {
            cache.clear();
            continue;
        }
        let usage = model.device().is_cuda().then(|| Usage::of(model.device())).transpose()?;
        peak_gpu_bytes = peak_gpu_bytes.max(usage.map(|usage| usage.reserved_bytes));
        hash.add(&logits)?;
        tokens.push(token);
        match &mut text {
            Some(_) if shape.is_end(token) => break,
            Some(text) if !arguments.json => text.print(token)?,
            _ => {}
        }
    }

    let steps_ms: Vec<_> = steps.iter().map(|seconds| (seconds * 1e5).round() / 1e2).collect();
    let (prefill_s, token_ms) = (process::median(prefills), process::median(steps_ms.clone()));
    let report = model.runtime().map(|runtime| runtime.report());
    let mut out = std::io::stdout();
    if arguments.json {
        let figures = json!({
            "tokens": tokens,
            "logits_hash": hash.hex(),
            "first_token_s": first_token_s,
            "load_s": load_s,
            "prefill_s": prefill_s,
            "token_ms": token_ms,
            "steps_ms": steps_ms,
            "budget_bytes": report.as_ref().map(|report| report.memory.budget_bytes),
            "peak_held_bytes": report.as_ref().map(|report| report.memory.peak_held_bytes),
            "streamed_bytes": report.as_ref().map_or(0, |report| report.counters.streamed_bytes),
            "peak_rss_bytes": process::peak_rss_bytes(),
            "peak_gpu_bytes": peak_gpu_bytes,
            "report": report,
        });
        writeln!(out, "{figures}")?;
    } else {
        writeln!(out, "{}\n", if text.is_some() { String::new() } else { format!("{tokens:?}") })?;
        report.iter().try_for_each(|report| writeln!(out, "{report}\n"))?;
        write!(out, "First token {:.2} s after the start", first_token_s.unwrap_or(f64::NAN))?;
        writeln!(out, "{}.", token_ms.map_or_else(String::new, |time| format!(", then {time:.1} ms a token")))?;
    }
    model.runtime().map_or(Ok(()), |runtime| arguments.offloading.export(runtime))
}

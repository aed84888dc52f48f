//! Fine-tunes a Llama that does not fit its budget, with low-rank adapters.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use flextensor_examples::fingerprint::Fingerprint;
use flextensor_examples::llama::{Llama, Shape};
use flextensor_examples::options::{BudgetFlag, Offloading};
use flextensor_examples::{hub, process};
use serde_json::json;
use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;
use tch::nn::{self, OptimizerConfig};
use tch::{Kind, Tensor};

/// Fine-tunes a Llama on a text file. The frozen weights stream through the forward and the backward pass.
#[derive(Parser)]
struct Arguments {
    /// A folder with config.json, tokenizer.json and safetensors, or an id on the Hugging Face Hub
    #[arg(long, value_name = "DIR|HUB_ID", default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    model: String,
    /// A size, "N% of weights", N% of the device, auto, or none for plain tch
    #[arg(long, value_name = "BUDGET", default_value = "25% of weights")]
    budget: BudgetFlag,
    /// The text to learn, in UTF-8
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Optimiser steps, each on the next stretch of the text
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// Tokens in a stretch
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// The adapters' rank
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(i64).range(1..=1024))]
    rank: i64,
    /// Write the adapters to this safetensors file
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    offloading: Offloading,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let text = std::fs::read_to_string(&arguments.text)
        .with_context(|| format!("cannot read {}", arguments.text.display()))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let folder = hub::locate(&arguments.model, &["config.json", "tokenizer.json"], &[])?;
    let shape = Shape::read(&folder)?;
    let ids = hub::encode(&hub::tokenizer(&folder)?, &text)?;
    ensure!(ids.len() > 1, "{} needs at least two tokens", arguments.text.display());

    let mut model = arguments.offloading.load(arguments.budget, &folder, shape.kind()?, |vs| Llama::new(vs, &shape))?;
    model.freeze();
    tch::manual_seed(0);
    let (device, runtime) = (model.device(), model.runtime().cloned());
    let adapters = nn::VarStore::new(device);
    model.add_adapters(&adapters.root(), arguments.rank);
    // The adapters count in the budget, and stay on the device.
    let keep =
        |runtime: &flextensor::Runtime| runtime.manage(&adapters).and_then(|()| runtime.keep_resident(&adapters));
    let _resident = runtime.as_ref().map(keep).transpose()?;

    let mut optimizer = nn::Adam::default().build(&adapters, 1e-3)?;
    let (mut losses, mut steps_ms, mut hash, mut out) =
        (Vec::new(), Vec::new(), Fingerprint::default(), std::io::stdout());
    let length = (arguments.tokens as usize).min(ids.len() - 1);
    for stretch in ids.windows(length + 1).step_by(length).cycle().take(arguments.steps as usize) {
        let (began, stretch) = (Instant::now(), Tensor::from_slice(stretch).to_device(device));
        let logits =
            model.logits(&stretch.narrow(0, 0, length as i64).unsqueeze(0)).squeeze_dim(0).to_kind(Kind::Float);
        let loss = logits.cross_entropy_for_logits(&stretch.narrow(0, 1, length as i64));
        optimizer.backward_step(&loss);
        losses.push(loss.double_value(&[]));
        steps_ms.push(began.elapsed().as_secs_f64() * 1e3);
        adapters.trainable_variables().iter().try_for_each(|variable| hash.add(&variable.grad()))?;
        if !arguments.json {
            writeln!(
                out,
                "step {:3}: loss {:.4}, {:.0} ms",
                losses.len(),
                losses[losses.len() - 1],
                steps_ms[losses.len() - 1]
            )?;
        }
    }
    if let Some(path) = &arguments.save {
        let copies: Vec<_> = adapters.variables().into_iter().map(|(name, variable)| (name, variable.copy())).collect();
        Tensor::write_safetensors(&copies, path).with_context(|| format!("cannot write {}", path.display()))?;
    }

    let report = runtime.as_ref().map(|runtime| runtime.report());
    if arguments.json {
        let figures = json!({
            "losses": losses,
            "gradients_hash": hash.hex(),
            "step_ms": process::median(steps_ms.clone()),
            "steps_ms": steps_ms,
            "peak_rss_bytes": process::peak_rss_bytes(),
            "report": report,
        });
        writeln!(out, "{figures}")?;
    } else {
        report.iter().try_for_each(|report| writeln!(out, "\n{report}"))?;
    }
    runtime.map_or(Ok(()), |runtime| arguments.offloading.export(&runtime))
}

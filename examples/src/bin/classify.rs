//! Classifies an image with tch's own ResNet-50, which has no annotations at all.

use anyhow::{Context, Result};
use clap::Parser;
use flextensor::Opaque;
use flextensor_examples::fingerprint::Fingerprint;
use flextensor_examples::hub;
use flextensor_examples::options::{BudgetFlag, Offloading};
use serde_json::json;
use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;
use tch::nn::ModuleT;
use tch::vision::{imagenet, resnet};
use tch::{Device, Kind};

/// Classifies an image with a ResNet-50 that does not fit its budget.
#[derive(Parser)]
struct Arguments {
    /// A JPEG, PNG or BMP file
    image: PathBuf,
    /// A safetensors file or folder, or an id on the Hugging Face Hub
    #[arg(long, value_name = "PATH|HUB_ID", default_value = "timm/resnet50.a1_in1k")]
    model: String,
    /// A size, "N% of weights", N% of the device, auto, or none for plain tch
    #[arg(long, value_name = "BUDGET", default_value = "15% of weights")]
    budget: BudgetFlag,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    offloading: Offloading,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let unreadable = || format!("cannot read the image {}", arguments.image.display());
    let bytes = std::fs::read(&arguments.image).with_context(unreadable)?;
    let image = imagenet::load_image_and_resize224_from_memory(&bytes).with_context(unreadable)?;
    let path = hub::locate(&arguments.model, &[], &[])?;
    let model = arguments
        .offloading
        .load(arguments.budget, &path, Some(Kind::Float), |vs| Opaque(resnet::resnet50(vs, 1000)))?;

    let began = Instant::now();
    let logits =
        tch::no_grad(|| model.forward_t(&image.unsqueeze(0).to_device(model.device()), false)).to_device(Device::Cpu);
    let seconds = began.elapsed().as_secs_f64();

    let best = imagenet::top(&logits.softmax(-1, Kind::Float), 5);
    let (report, mut out) = (model.runtime().map(|runtime| runtime.report()), std::io::stdout());
    if arguments.json {
        let mut hash = Fingerprint::default();
        hash.add(&logits)?;
        writeln!(
            out,
            "{}",
            json!({ "classes": best, "logits_hash": hash.hex(), "pass_s": seconds, "report": report })
        )?;
    } else {
        best.iter().try_for_each(|(probability, class)| writeln!(out, "{:5.1}%  {class}", 100.0 * probability))?;
        report.iter().try_for_each(|report| writeln!(out, "\n{report}"))?;
    }
    model.runtime().map_or(Ok(()), |runtime| arguments.offloading.export(runtime))
}

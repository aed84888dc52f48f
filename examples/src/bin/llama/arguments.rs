//! The command line.

use clap::builder::RangedU64ValueParser;
use flextensor_examples::options::{BudgetFlag, Offloading};

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(u32::MAX))
}

/// Talks to a Llama, Mistral, Mixtral, Qwen2, Qwen3 or Qwen3-MoE that does not fit its memory.
///
/// In a terminal it holds a conversation. Piped input is one question. With neither, it answers a sample question.
#[derive(clap::Parser)]
pub struct Arguments {
    /// A folder with config.json and the weights, or an id on the Hugging Face Hub
    #[arg(long, value_name = "DIR|HUB_ID", default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    pub model: String,
    /// A size, "N% of weights", N% of the device, auto, or none for plain tch
    #[arg(long, value_name = "BUDGET", default_value = "25% of weights")]
    pub budget: BudgetFlag,
    /// A small model with the same tokenizer, which proposes tokens for one pass to verify; it counts against the budget
    #[arg(long, value_name = "DIR|HUB_ID")]
    pub draft: Option<String>,
    /// One question to answer, or a text to continue if the model has no chat template
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_tokens")]
    pub prompt: Option<String>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_tokens")]
    pub system: Option<String>,
    /// Sample at this temperature; 0 is greedy [default: the model's own]
    #[arg(long, value_name = "T", conflicts_with = "json")]
    pub temperature: Option<f64>,
    /// Sample among the likeliest tokens that have this probability together [default: the model's own]
    #[arg(long, value_name = "P", conflicts_with = "json")]
    pub top_p: Option<f64>,
    /// Draw the same tokens on each run; with --draft, they also depend on timing
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// The most tokens of an answer [default: 64, but no limit for a typed or piped question]
    #[arg(long, value_name = "N", value_parser = count())]
    pub new_tokens: Option<usize>,
    /// Show where time and memory went, at the end
    #[arg(long)]
    pub report: bool,
    /// Print one JSON object, and no text; the choice of tokens is greedy
    #[arg(long, help_heading = "Benchmarking")]
    pub json: bool,
    /// A made-up prompt of this many tokens; needs no tokenizer, and ignores the end of the text and of the context
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..=1 << 20), help_heading = "Benchmarking")]
    pub prompt_tokens: Option<i64>,
    /// Go on with random tokens instead of the model's own, as llama-bench does, so that random weights cannot get into a rut
    #[arg(long, requires = "prompt_tokens", conflicts_with = "draft", help_heading = "Benchmarking")]
    pub random_tokens: bool,
    /// Run the prompt this many times before generating, and report the median time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(), help_heading = "Benchmarking")]
    pub prefills: usize,
    #[command(flatten, next_help_heading = "Offloading")]
    pub offloading: Offloading,
}

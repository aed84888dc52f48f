//! The loaded models, and the answers that they give.

use crate::arguments::Arguments;
use crate::figures::Figures;
use crate::progress;
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use flextensor::Budget;
use flextensor_examples::generation::{Generator, Runner, Sampler, Settings};
use flextensor_examples::hub;
use flextensor_examples::llama::{Llama, Shape};
use flextensor_examples::text::{Message, Text};
use std::io::{Write, stderr, stdout};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

/// Ends the answer under way after its current pass.
pub static IS_STOPPED: AtomicBool = AtomicBool::new(false);

pub struct Session<'a> {
    arguments: &'a Arguments,
    shape: Shape,
    settings: Settings,
    /// `None` for a made-up prompt.
    text: Option<Text>,
    generator: Generator,
    figures: Figures,
}

impl<'a> Session<'a> {
    pub fn open(arguments: &'a Arguments) -> Result<Self> {
        let needs_text = arguments.prompt_tokens.is_none();
        let optional = [&Text::FILES[..], &["generation_config.json"]].concat();
        let (files, optional) = if needs_text {
            (&["config.json", "tokenizer.json"][..], &optional[..])
        } else {
            (&["config.json"][..], &[][..])
        };
        let folder = hub::locate(&arguments.model, files, optional)?;
        let (shape, text) = (Shape::read(&folder)?, needs_text.then(|| Text::read(&folder)).transpose()?);
        let mut settings = if needs_text { Settings::read(&folder, &shape)? } else { Settings::default() };
        if arguments.json {
            settings = settings.greedy();
        } else if arguments.temperature.or(arguments.top_p).is_some() {
            (settings.do_sample, settings.temperature) = (Some(true), arguments.temperature.or(settings.temperature));
            settings.top_p = arguments.top_p.or(settings.top_p);
            settings.check()?;
        }

        // The draft comes first, so that an automatic budget sees its memory as taken.
        let (draft, began) =
            (arguments.draft.as_ref().map(|draft| load_draft(draft, arguments)).transpose()?, Instant::now());
        let model = arguments.offloading.load(arguments.budget, &folder, shape.kind()?, |vs| Llama::new(vs, &shape))?;
        let mut generator =
            Generator::new(Runner::new(model, shape.vocab_size), Sampler::new(settings.clone(), arguments.seed));
        if let Some(draft) = draft {
            let runtime = generator.target.model.runtime().filter(|_| arguments.budget.0 != Some(Budget::Auto));
            let (whole, bytes) = (runtime.map(|runtime| runtime.report().memory.budget_bytes), draft.model.bytes());
            if let Some((runtime, whole)) = runtime.zip(whole) {
                let shrunk = runtime.set_budget(Budget::Bytes(whole.saturating_sub(bytes).max(1)));
                shrunk.with_context(|| {
                    format!("the draft takes {} of the budget of {}", ByteSize(bytes), ByteSize(whole))
                })?;
            }
            generator.set_draft(draft, whole);
        }
        let mut figures = Figures::default();
        figures.load_s = began.elapsed().as_secs_f64();
        Ok(Self { arguments, shape, settings, text, generator, figures })
    }

    /// The most tokens that a prompt and its answer may have together.
    fn context(&self) -> usize {
        if self.text.is_some() { self.shape.max_position_embeddings } else { usize::MAX }
    }

    /// The tokens that the model answers.
    pub fn prompt(&self, messages: &[Message]) -> Result<Vec<i64>> {
        let made_up =
            || Ok((0..self.arguments.prompt_tokens.unwrap_or(0)).map(|index| index * 37 % 4000 + 100).collect());
        let (prompt, vocabulary) =
            (self.text.as_ref().map_or_else(made_up, |text| text.encode(messages))?, self.shape.vocab_size);
        let (highest, context) = (*prompt.iter().max().context("the prompt is empty")?, self.context());
        ensure!(highest < vocabulary, "the prompt has the token {highest}, but the vocabulary has only {vocabulary}");
        ensure!(
            prompt.len() < context,
            "the conversation has {} tokens, and outgrows the model's context of {context}",
            prompt.len()
        );
        Ok(prompt)
    }

    /// Generates at most so many tokens, and prints their text as it comes. Returns that text.
    pub fn answer(&mut self, mut tokens: Vec<i64>, most: usize) -> Result<String> {
        let (start, end, mut printed) =
            (tokens.len(), tokens.len().saturating_add(most).min(self.context()), String::new());
        let (mut random, mut has_ended) = (fastrand::Rng::with_seed(self.arguments.seed.unwrap_or(0)), false);
        IS_STOPPED.store(false, Relaxed);
        for _ in 1..self.arguments.prefills {
            self.pass(&tokens, 1, true)?;
            self.generator.target.forget();
        }
        while tokens.len() < end && !has_ended && !IS_STOPPED.load(Relaxed) {
            for (token, logits) in self.pass(&tokens, end - tokens.len(), tokens.len() == start)? {
                self.figures.note_token(token, &logits)?;
                has_ended = self.settings.is_end(token);
                if has_ended {
                    break;
                }
                tokens.push(if self.arguments.random_tokens { random.i64(0..self.shape.vocab_size) } else { token });
            }
            if let Some(text) = self.text.as_ref().filter(|_| !self.arguments.json) {
                let text = text.decode(&tokens[start..])?;
                let new = &text[text.ceil_char_boundary(printed.len())..];
                write!(stdout(), "{new}").and_then(|()| stdout().flush())?;
                printed += new;
            }
        }
        if !self.arguments.json {
            writeln!(
                stdout(),
                "{}",
                if self.text.is_some() { String::new() } else { format!("{:?}", self.figures.tokens) }
            )?;
        }
        if tokens.len() == self.context() {
            writeln!(
                stderr(),
                "The answer stops here, since it has filled the model's context of {} tokens.",
                tokens.len()
            )?;
        }
        Ok(printed)
    }

    fn pass(&mut self, tokens: &[i64], most: usize, is_prefill: bool) -> Result<Vec<(i64, tch::Tensor)>> {
        let (began, model) = (Instant::now(), &self.generator.target.model);
        let (device, watched) = (model.device(), model.runtime().filter(|_| is_prefill).cloned());
        let new = progress::during(watched, || self.generator.step(tokens, most))?;
        self.figures.note_pass(began.elapsed().as_secs_f64(), new.len(), is_prefill, device).map(|()| new)
    }

    pub fn close(self) -> Result<()> {
        let runtime = self.generator.target.model.runtime();
        let report = runtime.filter(|_| self.arguments.json || self.arguments.report).map(|runtime| runtime.report());
        if self.arguments.json {
            writeln!(stdout(), "{}", self.figures.to_json(&self.generator, report))?;
        } else {
            report.iter().try_for_each(|report| writeln!(stderr(), "\n{report}"))?;
            writeln!(stderr(), "\n{}", self.figures.summary(&self.generator))?;
        }
        runtime.map_or(Ok(()), |runtime| self.arguments.offloading.export(runtime))
    }
}

fn load_draft(model: &str, arguments: &Arguments) -> Result<Runner> {
    let folder = hub::locate(model, &["config.json"], &[])?;
    let shape = Shape::read(&folder)?;
    Ok(Runner::new(
        arguments.offloading.load_resident(&folder, shape.kind()?, |vs| Llama::new(vs, &shape))?,
        shape.vocab_size,
    ))
}

//! From a conversation to tokens, by the model's own chat template, and from tokens to text as they come.

use crate::hub;
use anyhow::{Context, Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::{Value, json};
use std::path::Path;
use tokenizers::Tokenizer;

/// A template may take this many steps, which is ample for any conversation that fits a context.
const FUEL: u64 = 100_000_000;

/// One turn of a conversation.
#[derive(Clone, Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: &'static str,
    /// What was said.
    pub content: String,
}

/// A model's tokenizer and chat template.
pub struct Text {
    tokenizer: Tokenizer,
    /// With the special tokens that it may name.
    template: Option<(Environment<'static>, Value)>,
}

impl Text {
    /// The files that it reads if they are there, besides `tokenizer.json`.
    pub const FILES: [&str; 2] = ["tokenizer_config.json", "chat_template.jinja"];

    /// Reads them from a model's folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let [config, own] = Self::FILES.map(|name| folder.join(name));
        let config = if config.exists() { hub::read_json(&config)? } else { json!({}) };
        let listed = config["chat_template"].as_array().and_then(|all| all.iter().find(|it| it["name"] == "default"));
        let inline = listed.map_or(&config["chat_template"], |it| &it["template"]).as_str().map(str::to_owned);
        let source = if own.exists() { Some(hub::read_text(&own)?) } else { inline };
        let tokens = config.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
        let tokens =
            tokens.filter_map(|(key, token)| Some((key.clone(), token.as_str().or(token["content"].as_str())?)));
        let template = source
            .map(compile)
            .transpose()
            .with_context(|| format!("cannot use the chat template in {}", folder.display()))?;
        Ok(Self { tokenizer: hub::tokenizer(folder)?, template: template.zip(Some(tokens.collect())) })
    }

    /// The text after which the model answers. One without a template continues the messages as they are.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let Some((templates, tokens)) = &self.template else {
            ensure!(
                messages.iter().all(|it| it.role != "system"),
                "the model has no chat template, so it takes no system prompt"
            );
            return Ok(messages.iter().map(|message| &*message.content).collect());
        };
        let mut context = tokens.clone();
        (context["messages"], context["add_generation_prompt"]) = (json!(messages), true.into());
        templates.get_template("chat")?.render(Serde(context)).context("the chat template refuses the conversation")
    }

    /// The tokens of that text.
    pub fn encode(&self, messages: &[Message]) -> Result<Vec<i64>> {
        // A template writes the special tokens itself.
        hub::encode_with(&self.tokenizer, &self.render(messages)?, self.template.is_none())
    }

    /// The text of an answer so far. A token may end in the middle of a character, which is then left for later.
    pub fn decode(&self, tokens: &[i64]) -> Result<String> {
        let ids: Vec<_> = tokens.iter().map(|&token| token as u32).collect();
        let text = self.tokenizer.decode(&ids, &Default::default()).map_err(|error| anyhow!("{error}"))?;
        Ok(text.trim_end_matches(char::REPLACEMENT_CHARACTER).to_owned())
    }
}

/// With the settings and functions that transformers gives a template.
fn compile(source: String) -> Result<Environment<'static>> {
    let mut templates = Environment::new();
    templates.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    templates.set_fuel(Some(FUEL));
    templates.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    let failure = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    templates.add_function("raise_exception", move |message: String| Err::<String, _>(failure(message)));
    templates.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|error| failure(error.to_string()))
    });
    // Jinja reads any line ending as a line feed.
    templates.add_template_owned("chat", source.replace("\r\n", "\n"))?;
    Ok(templates)
}

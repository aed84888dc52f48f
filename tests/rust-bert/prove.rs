//! Runs models that we did not write, with their real checkpoints and a quarter of their memory, and compares every bit with
//! a plain run. Its arguments are the folders of BERT, GPT-2, T5 and BART, and a traced ResNet-50.

use flextensor::{Budget, Checkpoint, Config, Opaque, Runtime};
use flextensor_tests::{assert_same, assert_streamed, rss_growth};
use rust_bert::pipelines::common::ModelResource;
use rust_bert::pipelines::generation_utils::{GenerateConfig, LanguageGenerator};
use rust_bert::resources::LocalResource;
use rust_bert::{Config as _, bart, bert, gpt2, t5};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use tch::{CModule, Device, TchError, Tensor, nn};
use tempfile::TempPath;

fn quarter() -> Runtime {
    Runtime::new(Config::new().device(Device::Cpu).budget(Budget::OfWeights(0.25))).unwrap()
}

/// `load` returns its runtime, and what compares one run.
fn prove<F: Fn()>(name: &str, way: &str, load: impl FnOnce(&Runtime) -> F) {
    let runtime = quarter();
    let (compare, peak) = rss_growth(|| load(&runtime));
    (0..3).for_each(|_| compare());
    assert_streamed(&runtime);
    let memory = runtime.report().memory;
    let [weights, budget, peak] = [memory.weight_bytes, memory.budget_bytes, peak].map(|bytes| bytes / 1_000_000);
    println!("| {name} | {way} | {weights} | {budget} | {peak} | same bits |");
}

/// `key_of` is the same mapping as the checkpoint's, for the plain run. Returns the model as an `.ot` file.
fn prove_model<M>(
    (name, folder): (&str, &Path),
    (map, key_of): (fn(Checkpoint) -> Checkpoint, fn(&str) -> String),
    new: impl Fn(&nn::Path) -> M,
    run: impl Fn(&M) -> Tensor,
) -> TempPath {
    let (vars, archive) = (nn::VarStore::new(Device::Cpu), tempfile::NamedTempFile::with_suffix(".ot").unwrap().into_temp_path());
    let (plain, stored) = (new(&vars.root()), HashMap::<_, _>::from_iter(Tensor::read_safetensors(folder.join("model.safetensors")).unwrap()));
    vars.variables().into_iter().for_each(|(name, mut it)| it.copy_(stored.get(&key_of(&name)).expect(&name)));
    vars.save(&archive).unwrap();
    let (expected, run) = (&run(&plain), &run);
    drop((plain, vars, stored));
    for (way, checkpoint) in [("`load`, safetensors", map(Checkpoint::new(folder))), ("`load`, .ot", Checkpoint::new(&archive))] {
        prove(name, way, |runtime| {
            let model = runtime.load(checkpoint, |vs| Opaque(new(vs))).unwrap();
            move || assert_same(&run(&model), expected)
        });
    }
    prove(name, "`take_over`, .ot", |runtime| {
        let mut vars = nn::VarStore::new(Device::Cpu);
        let model = runtime.take_over(|| Ok::<_, TchError>((new(&vars.root()), vars.load(&archive)?).0)).unwrap();
        move || assert_same(&run(&model), expected)
    });
    archive
}

fn bert_key(name: &str) -> String {
    let key = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
    key.replace("cls.predictions.decoder.weight", "bert.embeddings.word_embeddings.weight")
}

fn main() {
    let paths: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [bert, gpt2, t5, bart, resnet] = &paths[..] else { panic!("scripts/prove gives it five paths") };
    let (_no_grad, tokens) = (tch::no_grad_guard(), &(Tensor::arange(24, tch::kind::INT64_CPU).unsqueeze(0) * 37 + 100));
    println!("| Model | Way | Weights, MB | Budget, MB | Peak growth while loading, MB | Result |\n|---|---|---|---|---|---|");

    let config = bert::BertConfig::from_file(bert.join("config.json"));
    prove_model(("BERT", bert), (|it| it.key_of(bert_key), bert_key), |vs| bert::BertForMaskedLM::new(vs, &config), |model| {
        model.forward_t(Some(tokens), None, None, None, None, None, None, false).prediction_scores
    });
    let config = t5::T5Config::from_file(t5.join("config.json"));
    prove_model(("T5", t5), (|it| it, str::to_owned), |vs| t5::T5ForConditionalGeneration::new(vs, &config), |model| {
        model.forward_t(Some(tokens), None, None, Some(tokens), None, None, None, None, false).decoder_output
    });
    let (config, key_of) = (bart::BartConfig::from_file(bart.join("config.json")), |name: &str| name.replace("shared", "decoder.embed_tokens"));
    prove_model(("BART", bart), (|it| it, key_of), |vs| bart::BartForConditionalGeneration::new(vs, &config), |model| {
        model.forward_t(Some(tokens), None, None, Some(tokens), None, None, false).decoder_output
    });
    let (config, key_of) = (gpt2::Gpt2Config::from_file(gpt2.join("config.json")), |name: &str| name.replace("transformer.", ""));
    let archive = prove_model(("GPT-2", gpt2), (|it| it.add_prefix("transformer."), key_of), |vs| gpt2::GPT2LMHeadModel::new(vs, &config), |model| {
        model.forward_t(Some(tokens), None, None, None, None, None, false).unwrap().lm_logits
    });

    let file = |local_path| Box::new(LocalResource { local_path });
    let generator = || {
        gpt2::GPT2Generator::new(GenerateConfig {
            model_type: rust_bert::pipelines::common::ModelType::GPT2,
            model_resource: ModelResource::Torch(file(archive.to_path_buf())),
            config_resource: file(gpt2.join("config.json")),
            vocab_resource: file(gpt2.join("vocab.json")),
            merges_resource: Some(file(gpt2.join("merges.txt"))),
            min_length: 0,
            max_length: Some(16),
            do_sample: false,
            early_stopping: true,
            num_beams: 2,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            repetition_penalty: 1.0,
            length_penalty: 1.0,
            no_repeat_ngram_size: 3,
            num_return_sequences: 1,
            num_beam_groups: None,
            diversity_penalty: None,
            device: Device::Cpu,
            kind: None,
        })
    };
    let generate = |generator: &gpt2::GPT2Generator| {
        let options = rust_bert::pipelines::generation_utils::GenerateOptions { output_scores: true, ..Default::default() };
        let output = generator.generate(Some(&["The sky is"]), Some(options)).unwrap().remove(0);
        (output.text, output.score.unwrap().to_bits())
    };
    let expected = generate(&generator().unwrap());
    prove("`GPT2Generator`", "`take_over`, .ot", |runtime| {
        let pipeline = runtime.take_over(generator).unwrap();
        move || assert_eq!(generate(&pipeline), expected)
    });

    let image = [Tensor::randn([2, 3, 224, 224], tch::kind::FLOAT_CPU)];
    let plain = CModule::load(resnet).unwrap();
    prove("ResNet-50", "`load_module`", |runtime| {
        let module = runtime.load_module(resnet).unwrap();
        move || assert_same(&module.forward_ts(&image).unwrap(), &plain.forward_ts(&image).unwrap())
    });
}

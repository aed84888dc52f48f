#[derive(flextensor::Offloadable)]
struct Attention {
    query: tch::nn::Linear,
}

#[derive(flextensor::Offloadable)]
struct Model {
    layers: Vec<Attention>,
    head: tch::nn::Linear,
}

fn main() {
    let _ = flextensor::patterns!(Model, "head", "layers.*.qeury");
}

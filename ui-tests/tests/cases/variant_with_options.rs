#[derive(flextensor::Offloadable)]
enum Layer {
    #[offload(skip)]
    Dense(tch::Tensor),
}

fn main() {}

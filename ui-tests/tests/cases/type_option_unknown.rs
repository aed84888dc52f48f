#[derive(flextensor::Offloadable)]
#[offload(skip)]
struct Layer(tch::Tensor);

fn main() {}

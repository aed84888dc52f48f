#[derive(flextensor::Offloadable)]
union Layer {
    bits: u32,
}

fn main() {}

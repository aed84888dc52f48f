struct Model;

fn main() {
    let _ = flextensor::patterns!(Model, "head");
}

//! Lets the programs find libtorch without `LD_LIBRARY_PATH`.

fn main() {
    println!("cargo::rustc-link-arg={}", std::env::var("DEP_FLEXTENSOR_RPATH").expect("flextensor has found libtorch"));
}

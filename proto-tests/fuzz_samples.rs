//! The fuzzer's checks, on small seeded changes to its samples, so that they stay in working order.

#[path = "fuzz/parsers.rs"]
mod parsers;

#[test]
fn each_parser_survives_small_changes_to_its_samples() {
    let mut random = fastrand::Rng::with_seed(1);
    for parser in parsers::PARSERS {
        for sample in parser.samples {
            for _ in 0..200 {
                let mut input = sample.to_vec();
                for _ in 0..random.u8(..3) {
                    input[random.usize(..sample.len())] = sample[random.usize(..sample.len())];
                }
                (parser.check)(&input[..random.usize(sample.len() / 2..=sample.len())]);
            }
        }
    }
}

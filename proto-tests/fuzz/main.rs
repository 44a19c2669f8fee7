//! Hands libFuzzer's inputs to the parsers. Invariant: an input's first byte picks its parser.

#![no_main]

mod parsers;

use parsers::PARSERS;

libfuzzer_sys::fuzz_target!(
    init: write_samples(),
    |input: &[u8]| {
        if let [choice, rest @ ..] = input {
            (PARSERS[usize::from(*choice) % PARSERS.len()].check)(rest);
        }
    }
);

fn write_samples() {
    let Some(corpus) = std::env::var_os("FUZZ_CORPUS").map(std::path::PathBuf::from) else {
        return;
    };
    for (choice, parser) in (0..).zip(PARSERS) {
        for (number, sample) in parser.samples.iter().enumerate() {
            let path = corpus.join(format!("sample-{choice}-{number}"));
            std::fs::write(path, [&[choice], *sample].concat()).expect("the corpus is writable");
        }
    }
}

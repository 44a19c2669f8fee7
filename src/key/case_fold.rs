//! Lowers text as one database's `lower()` does, which depends on its locale and its version.
//!
//! Invariant: a `CaseFold` exists only if it gave the database's answer for every probe.

use std::collections::HashMap;

/// Texts in which a letter's neighbours change how some locales lower it.
const IN_CONTEXT: [&str; 5] = ["ΑΣ", "ΑΣΑ", "I\u{307}", "I\u{300}", "J\u{301}"];
/// No letter past this has a case.
const LAST_CASED: char = '\u{1ffff}';

#[derive(Debug)]
pub struct CaseFold {
    lowered: HashMap<char, String>,
    /// Whether Σ becomes ς at the end of a word.
    has_final_sigma: bool,
}

impl CaseFold {
    /// The texts for the database to lower.
    pub fn probes() -> Vec<String> {
        let is_cased = |letter: &char| letter.to_lowercase().ne([*letter]);
        let letters = ('A'..=LAST_CASED).filter(is_cased).map(String::from);
        letters.chain(IN_CONTEXT.map(String::from)).collect()
    }

    /// Nothing if the database lowers by rules that these answers do not tell.
    pub fn learn(probes: &[String], answers: &[String]) -> Option<Self> {
        let mut pairs = probes.iter().zip(answers);
        let letters = pairs.clone().filter(|(probe, answer)| probe != answer);
        let fold = Self {
            lowered: letters
                .filter_map(|(probe, answer)| Some((probe.parse().ok()?, answer.clone())))
                .collect(),
            has_final_sigma: answers.iter().any(|answer| answer == "ας"),
        };
        pairs.all(|(probe, answer)| fold.lower(probe) == *answer).then_some(fold)
    }

    pub fn lower(&self, text: &str) -> String {
        // Unicode's rule for the end of a word is the standard library's too.
        let by_unicode = (self.has_final_sigma && text.contains('Σ')).then(|| text.to_lowercase());
        let mut sigmas = by_unicode.iter().flat_map(|it| it.matches(['σ', 'ς']));
        let mut lowered = String::with_capacity(text.len());
        for letter in text.chars() {
            let sigma = matches!(letter, 'Σ' | 'σ' | 'ς').then(|| sigmas.next()).flatten();
            match sigma.or_else(|| self.lowered.get(&letter).map(String::as_str)) {
                Some(lower) => lowered.push_str(lower),
                None => lowered.push(letter),
            }
        }
        lowered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learnt(lower: impl Fn(&str) -> String) -> Option<CaseFold> {
        let probes = CaseFold::probes();
        CaseFold::learn(&probes, &probes.iter().map(|it| lower(it)).collect::<Vec<_>>())
    }

    #[test]
    fn it_lowers_as_it_was_shown_or_not_at_all() {
        assert_eq!(learnt(str::to_ascii_lowercase).unwrap().lower("KÉΣ"), "kÉΣ");
        assert_eq!(learnt(str::to_lowercase).unwrap().lower("KÉ σΣΟΣ"), "ké σσος");
        let by_letter = |text: &str| text.chars().flat_map(char::to_lowercase).collect();
        assert_eq!(learnt(by_letter).unwrap().lower("ΟΣ"), "οσ");
        let turkish = |text: &str| text.replace("I\u{307}", "i").replace('I', "ı").to_lowercase();
        assert!(learnt(turkish).is_none());
    }
}

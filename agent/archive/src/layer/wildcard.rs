//! Docker's wildcards, for COPY's sources and for `.dockerignore`.

/// `*`, `?` and `[a-z]` or `[^a-z]` stay within a name, `**` crosses folders, and `\` escapes.
#[derive(Clone, Debug)]
pub struct Pattern(Vec<Token>);

#[derive(Clone, Debug)]
enum Token {
    Literal(char),
    Class {
        negated: bool,
        ranges: Vec<(char, char)>,
    },
    Star,
    /// `**/`
    Folders,
    /// Any other `**`.
    Anything,
}

impl Pattern {
    /// Gives nothing if a `[` is not closed or a `\` comes last.
    pub fn new(pattern: &str) -> Option<Self> {
        let mut rest = pattern.chars().peekable();
        let mut tokens = Vec::new();
        while let Some(next) = rest.next() {
            tokens.push(match next {
                '*' if rest.next_if_eq(&'*').is_none() => Token::Star,
                '*' if rest.next_if_eq(&'/').is_some() => Token::Folders,
                '*' => Token::Anything,
                '?' => Token::Class { negated: true, ranges: Vec::new() },
                '[' => {
                    let negated = rest.next_if_eq(&'^').is_some();
                    let mut ranges = Vec::new();
                    while ranges.is_empty() || rest.next_if_eq(&']').is_none() {
                        let low = unescaped(&mut rest)?;
                        let high = if rest.next_if_eq(&'-').is_some() { unescaped(&mut rest)? } else { low };
                        ranges.push((low, high));
                    }
                    Token::Class { negated, ranges }
                }
                '\\' => Token::Literal(rest.next()?),
                other => Token::Literal(other),
            });
        }
        Some(Self(tokens))
    }

    /// Whether all of `text` matches.
    pub fn matches(&self, text: &str) -> bool {
        let text: Vec<char> = text.chars().collect();
        // Whether the tokens so far can end at each place. Unlike backtracking, this is never slow.
        let mut ends: Vec<bool> = (0..=text.len()).map(|place| place == 0).collect();
        for token in &self.0 {
            let mut began = false;
            let mut old_before = false;
            let mut new_before = false;
            for (place, end) in ends.iter_mut().enumerate() {
                let old = *end;
                let last = place.checked_sub(1).map(|index| text[index]);
                began |= old;
                *end = match token {
                    Token::Literal(literal) => old_before && last == Some(*literal),
                    Token::Class { negated, ranges } => last.is_some_and(|last| {
                        let listed = ranges.iter().any(|&(low, high)| (low..=high).contains(&last));
                        old_before && last != '/' && listed != *negated
                    }),
                    Token::Star => old || (new_before && last != Some('/')),
                    Token::Folders => old || (began && last == Some('/')),
                    Token::Anything => began,
                };
                old_before = old;
                new_before = *end;
            }
            if !began {
                return false;
            }
        }
        ends[text.len()]
    }
}

fn unescaped(rest: &mut impl Iterator<Item = char>) -> Option<char> {
    rest.next().and_then(|next| if next == '\\' { rest.next() } else { Some(next) })
}

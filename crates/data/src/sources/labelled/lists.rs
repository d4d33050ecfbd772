//! Labels that are lists of classes, as in `[0, 3]`, `Edema|Mass` or `haze primary`.
//!
//! A name such as `golden retriever` is no list, so the whole of a data set's labels has to show that they are.

use std::collections::{BTreeSet, HashSet};

use super::one_hot::mark;
use crate::classes::number;

/// In the order in which they are tried.
const SEPARATORS: [char; 5] = ['|', ';', ',', '+', ' '];
/// What NIH's chest X-rays have in the place of an empty list.
const NO_CLASS: &str = "no finding";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ListSyntax {
    /// `None` if only brackets make a list.
    separator: Option<char>,
    /// Whether a list has 0 or 1 for every class.
    is_dense: bool,
    /// Whether [`NO_CLASS`] is known to be no class.
    drops_no_class: bool,
}

/// As Python, NumPy and JSON write a list, a tuple or a set.
fn in_brackets(label: &str) -> Option<&str> {
    ["[]", "()", "{}"].into_iter().find_map(|pair| label.strip_prefix(&pair[..1])?.strip_suffix(&pair[1..]))
}

pub fn has_brackets(label: &str) -> bool {
    in_brackets(label).is_some()
}

/// A quoted name may hold the separator.
fn items(list: &str) -> Vec<&str> {
    let separator = if list.contains([',', '\'', '"']) { ',' } else { ' ' };
    let (mut items, mut rest) = (Vec::new(), list.trim());
    while !rest.is_empty() {
        // NumPy 2 writes `np.int64(3)` and `np.str_('a')`.
        if let Some((_, inside)) = rest.strip_prefix("np.").and_then(|it| it.split_once('(')) {
            let (item, after) = unquoted(inside).or(inside.split_once(')')).unwrap_or((inside, ""));
            items.push(item);
            rest = after.trim_start_matches([')', ',', ' ', '\n']);
            continue;
        }
        let (item, after) = unquoted(rest).or(rest.split_once(separator)).unwrap_or((rest, ""));
        items.push(item.trim().strip_prefix("np.").map_or(item.trim(), |boolean| boolean.trim_end_matches('_')));
        rest = after.trim_start_matches([',', ' ', '\n']);
    }
    items
}

/// What is in the quotes that `text` begins with, and the rest.
fn unquoted(text: &str) -> Option<(&str, &str)> {
    let quote = text.chars().next().filter(|first| ['\'', '"'].contains(first))?;
    text[1..].split_once(quote)
}

/// As ages are binned: `(0, 2)`, `[40, 50)`, `60+`. Lists of two classes would be more than the classes are.
fn are_ranges(labels: &[&str]) -> bool {
    let mut ends = HashSet::new();
    let mut count = 0;
    for label in labels {
        let Some(inside) = label.strip_prefix(['(', '[']).and_then(|it| it.strip_suffix([')', ']'])) else {
            if number(label).is_some() {
                return false;
            }
            continue;
        };
        let end = |text: &str| text.trim().parse::<f64>().ok();
        match inside.split_once(',').map(|(low, high)| (end(low), end(high))) {
            Some((Some(low), Some(high))) if low < high => ends.extend([low, high].map(f64::to_bits)),
            _ => return false,
        }
        count += 1;
    }
    count > 1 && ends.len() > count
}

impl ListSyntax {
    /// `labels` are all that the data has, each once. `classes` are the network's, if they are known.
    pub fn of(labels: &[&str], classes: Option<&[String]>) -> Option<Self> {
        let known: Option<HashSet<_>> = classes.map(|names| names.iter().map(|name| name.to_lowercase()).collect());
        let is_known = |name: &str| known.as_ref().is_some_and(|known| known.contains(&name.to_lowercase()));
        if labels.iter().all(|label| is_known(label)) || (known.is_none() && are_ranges(labels)) {
            return None;
        }
        let drops_no_class = known.is_some() && !is_known(NO_CLASS);
        let with = |separator| Self { separator, is_dense: false, drops_no_class };
        let is_list = |syntax: &Self| {
            let lists: Vec<_> = labels.iter().map(|label| syntax.written(label)).collect();
            let parts: HashSet<&str> = lists.iter().flatten().copied().collect();
            let alone: HashSet<&str> = lists.iter().filter(|list| list.len() == 1).map(|list| list[0]).collect();
            let mentions: usize = lists.iter().map(Vec::len).sum();
            let lengths: BTreeSet<usize> = lists.iter().map(Vec::len).collect();
            let is_part_of_names = !matches!(syntax.separator, Some('|' | ';'));
            // As Gleason's grades `3+3` and `4+3` are.
            let repeats = |list: &Vec<&str>| HashSet::<&&str>::from_iter(list).len() < list.len();
            let are_sums = syntax.separator == Some('+') && (lengths.len() == 1 || lists.iter().any(repeats));
            lengths.last() > Some(&1)
                && !are_sums
                && (parts.iter().all(|part| is_known(part))
                    || parts.iter().all(|part| number(part).is_some() || mark(part).is_some())
                    || alone.len() == parts.len()
                    // Names share a few words, but seldom so many that the words are the fewer.
                    || (lengths.len() > 1 && mentions > parts.len() && (!is_part_of_names || 2 * labels.len() >= 3 * parts.len())))
        };
        let by_brackets = labels.iter().any(|label| has_brackets(label)).then(|| with(None));
        let syntax = by_brackets.or_else(|| SEPARATORS.into_iter().map(|it| with(Some(it))).find(is_list))?;
        let marks = |label: &&str| syntax.written(label).into_iter().map(mark).collect::<Option<Vec<_>>>();
        let rows: Option<Vec<_>> = labels.iter().map(marks).collect();
        let is_dense = rows.is_some_and(|rows| {
            rows.iter().all(|row| row.len() > 1 && row.len() == rows[0].len()) && rows != [[false, true]]
        });
        Some(Self { is_dense, ..syntax })
    }

    fn written(self, label: &str) -> Vec<&str> {
        let mut parts = match (in_brackets(label), self.separator) {
            (Some(list), _) => items(list),
            (None, Some(separator)) => label.split(separator).map(str::trim).collect(),
            (None, None) => vec![label],
        };
        parts.retain(|part| !(part.is_empty() || (self.drops_no_class && part.eq_ignore_ascii_case(NO_CLASS))));
        parts
    }

    /// The classes' names, or their numbers.
    pub fn parts(self, label: &str) -> Vec<String> {
        let written = self.written(label).into_iter();
        if !self.is_dense {
            return written
                .map(|part| part.strip_suffix(".0").filter(|it| number(it).is_some()).unwrap_or(part).into())
                .collect();
        }
        written.enumerate().filter(|&(_, part)| mark(part) == Some(true)).map(|(class, _)| class.to_string()).collect()
    }

    /// How many classes a dense list shows.
    pub fn width(self, label: &str) -> Option<usize> {
        self.is_dense.then(|| self.written(label).len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(labels: &[&str], classes: Option<&[&str]>) -> Option<String> {
        let classes = classes.map(|names| Vec::from_iter(names.iter().map(|name| name.to_string())));
        let syntax = ListSyntax::of(labels, classes.as_deref())?;
        Some(Vec::from_iter(labels.iter().map(|label| syntax.parts(label).join("&"))).join("/"))
    }

    #[test]
    fn lists_are_read_as_people_write_them() {
        for (labels, expected) in [
            (&["[0, 2]", "[]", "[1.0]"][..], "0&2//1"),
            (&["['a, b', \"c's\"]", "('d',)", "['e' 'f g']"], "a, b&c's/d/e&f g"),
            (&["[0 2]", "1"], "0&2/1"),
            (&["[0, 1]", "[0, 2]", "[1, 2]"], "0&1/0&2/1&2"),
            (&["[np.int64(0), np.int64(10)]", "[np.float32(2.0)]"], "0&10/2"),
            (&["[np.str_('a (b)'), np.str_('c')]", "[]"], "a (b)&c/"),
            (&["[np.True_, np.False_]", "[np.True_, np.True_]"], "0/0&1"),
            (&["sea+sky", "sky", "sea"], "sea&sky/sky/sea"),
            (&["[1. 0. 1.]", "[0. 0. 0.]"], "0&2/"),
            (&["[true,false]", "[false,true]"], "0/1"),
            (&["1 0 1", "0 1 0"], "0&2/1"),
            (&["16 0", "7 1 2 0", "5"], "16&0/7&1&2&0/5"),
            (&["Edema|Mass", "Pleural Thickening", "Mass", ""], "Edema&Mass/Pleural Thickening/Mass/"),
            (&["scab", "rust", "scab rust"], "scab/rust/scab&rust"),
            (&["sea, sky", "sky", "sea"], "sea&sky/sky/sea"),
            (&["a b", "a c", "a b c", "b c", "c b a"], "a&b/a&c/a&b&c/b&c/c&b&a"),
        ] {
            assert_eq!(read(labels, None).as_deref(), Some(expected), "{labels:?}");
        }
    }

    #[test]
    fn names_of_several_words_are_no_lists() {
        for labels in [
            &["golden retriever", "Labrador retriever", "pug"][..],
            &["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
            &["red car", "blue car", "red bus", "blue bus", "red van", "blue van", "tan car", "tan bus", "tan van"],
            &["Apple Red 1", "Apple Red 2", "Cherry 1", "Cherry 2", "Apple Golden 1", "Banana", "Banana Red"],
            &["apple", "apple pie", "C++"],
            &["0", "1"],
            &["3+4", "4+3", "4+5", "5+4"],
            &["negative", "0+0", "3+3", "3+4", "4+3", "4+4", "4+5", "5+4", "5+5", "3+5", "5+3"],
            &["(0, 2)", "(4, 6)", "(8, 12)", "60+"],
            &["[0, 10)", "[10, 20)", "[20, 30]"],
            &["(-0.001, 2.5]", "(2.5, inf]"],
        ] {
            assert_eq!(read(labels, None), None, "{labels:?}");
        }
    }

    #[test]
    fn the_networks_classes_decide() {
        let labels = ["scab", "rust", "scab rust"];
        assert_eq!(read(&labels, Some(&labels)), None);
        assert_eq!(read(&["a b", "c"], Some(&["a", "b", "c"])).unwrap(), "a&b/c");
        assert_eq!(read(&["a|b", "No Finding"], Some(&["a", "b"])).unwrap(), "a&b/");
    }
}

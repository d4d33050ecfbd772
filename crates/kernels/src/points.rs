//! The points at which Winograd's larger tiles evaluate their polynomials, and the coefficients that follow from them.

const MOST_PAIRS: usize = 4;

/// F(M×M) for an even `M` evaluates at zero, at infinity, and at `M / 2` points with both signs.
pub struct Points {
    /// Of each point, from the zeroth.
    pub powers: [[f32; 2 * MOST_PAIRS]; MOST_PAIRS],
    /// The polynomial whose roots are the points' squares, from its constant term.
    pub of_all: [f32; MOST_PAIRS + 1],
    /// The same without each point in turn.
    pub of_others: [[f32; MOST_PAIRS + 1]; MOST_PAIRS],
    /// Lagrange's weights.
    pub at_zero: f32,
    pub at_point: [f32; MOST_PAIRS],
}

impl Points {
    /// Of the short binary fractions, these round least: 5, 21 and 113 times as much as the direct product. The
    /// textbook's 1 and 2 give F(4×4) a factor of 11.
    pub const fn for_side(side: usize) -> Self {
        Self::new(match side {
            6 => &[0.5, 1.0, 2.0],
            8 => &[0.4375, 0.8125, 1.25, 2.375],
            _ => &[0.625, 1.5],
        })
    }

    const fn new(points: &[f64]) -> Self {
        let of_all = with_squares_as_roots(points, None);
        let mut new = Self {
            powers: [[0.0; _]; _],
            of_all,
            of_others: [[0.0; _]; _],
            at_zero: 1.0 / of_all[0],
            at_point: [0.0; _],
        };
        let mut pair = 0;
        while pair < points.len() {
            let point = points[pair];
            let (mut exponent, mut power) = (0, 1.0);
            while exponent < 2 * MOST_PAIRS {
                new.powers[pair][exponent] = power as f32;
                (exponent, power) = (exponent + 1, power * point);
            }
            let (mut other, mut distances) = (0, 2.0 * point * point);
            while other < points.len() {
                if other != pair {
                    distances *= point * point - points[other] * points[other];
                }
                other += 1;
            }
            new.at_point[pair] = (1.0 / distances) as f32;
            new.of_others[pair] = with_squares_as_roots(points, Some(pair));
            pair += 1;
        }
        new
    }
}

const fn with_squares_as_roots(points: &[f64], without: Option<usize>) -> [f32; MOST_PAIRS + 1] {
    let mut exact = [0.0; MOST_PAIRS + 1];
    let mut rounded = [0.0; MOST_PAIRS + 1];
    exact[0] = 1.0;
    let mut root = 0;
    while root < points.len() {
        if !matches!(without, Some(left_out) if left_out == root) {
            let (mut degree, mut lower) = (0, 0.0);
            while degree <= MOST_PAIRS {
                (exact[degree], lower) = (lower - exact[degree] * points[root] * points[root], exact[degree]);
                rounded[degree] = exact[degree] as f32;
                degree += 1;
            }
        }
        root += 1;
    }
    rounded
}

//! A transformer's block. Its values are `[tokens, features]`.

use super::builder::{Builder, Value};

/// More would make the tests slow.
const MOST_TOKENS: usize = 70;

impl Builder {
    /// From a map to the features of one token.
    pub(super) fn transformer(&mut self, map: &Value) -> Value {
        let flat = self.reshape(map, &[map.shape[0], map.shape[1] * map.shape[2]]);
        let tokens = self.transpose(&flat, &[1, 0]);
        let tokens = self.slice(&tokens, 0, tokens.shape[0].min(MOST_TOKENS));
        let heads = self.between(1, 3);
        let features = heads * self.between(1, 20);
        let x = self.linear(&tokens, features);

        let normalized = self.layer_norm(&x, 2);
        let attended = self.attention(&normalized, heads);
        let x = self.apply("Add", &x, &[&attended.name]);
        let normalized = self.layer_norm(&x, 2);
        let hidden = self.linear(&normalized, 2 * features);
        let hidden = self.any_activation(&hidden);
        let output = self.linear(&hidden, features);
        let x = self.apply("Add", &output, &[&x.name]);

        let token = self.between(0, x.shape[0] - 1);
        let chosen = self.slice(&x, token, token + 1);
        self.reshape(&chosen, &[features])
    }

    fn linear(&mut self, x: &Value, outputs: usize) -> Value {
        let weights = self.weights(&[x.shape[1], outputs], x.shape[1]);
        let product = self.node("MatMul", &[&x.name, &weights], Vec::new(), &[x.shape[0], outputs]);
        let bias = self.weights(&[outputs], 30);
        self.apply("Add", &product, &[&bias])
    }

    fn attention(&mut self, x: &Value, heads: usize) -> Value {
        let [tokens, features] = x.shape[..] else { unreachable!("it has two axes") };
        let width = features / heads;
        let all = self.linear(x, 3 * features);
        let all = self.reshape(&all, &[tokens, 3 * heads, width]);
        let all = self.transpose(&all, &[1, 0, 2]);
        let [mut queries, keys, values] = [0, 1, 2].map(|part| self.slice(&all, part * heads, (part + 1) * heads));
        let keys = self.transpose(&keys, &[0, 2, 1]);
        let scales_first = self.chance();
        if scales_first {
            queries = self.with_number("Mul", &queries, 1.0 / (width as f32).sqrt());
        }
        let mut scores = self.node("MatMul", &[&queries.name, &keys.name], Vec::new(), &[heads, tokens, tokens]);
        if !scales_first {
            scores = self.with_number("Div", &scores, (width as f32).sqrt());
        }
        for _ in 0..self.between(0, 2) {
            let own_heads = if self.chance() { heads } else { 1 };
            let bias = self.weights(&[own_heads, tokens, tokens], 3);
            scores = self.apply("Add", &scores, &[&bias]);
        }
        let mut shares = self.apply("Softmax", &scores, &[]);
        if self.between(0, 3) == 0 {
            // This leaves plain products, which no pass may join.
            shares = self.with_number("Add", &shares, 0.01);
        }
        let mixed = self.node("MatMul", &[&shares.name, &values.name], Vec::new(), &values.shape);
        let mixed = self.transpose(&mixed, &[1, 0, 2]);
        let mixed = self.reshape(&mixed, &[tokens, features]);
        self.linear(&mixed, features)
    }
}

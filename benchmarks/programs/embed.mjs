// Embed each line of a file with transformers.js, without any reference to ortnorm.
//
// Usage: node embed.mjs MODEL_DIRECTORY TEXT_PATH OUTPUT_PATH

import { readFileSync, writeFileSync } from "node:fs";
import { pipeline } from "@huggingface/transformers";

const BATCH_SIZE = 32;

const [modelDirectory, textPath, outputPath] = process.argv.slice(2);
const texts = readFileSync(textPath, "utf8").split("\n");
const extractFeatures = await pipeline("feature-extraction", modelDirectory, { dtype: "fp32" });
const values = [];
for (let start = 0; start < texts.length; start += BATCH_SIZE) {
  const vectors = await extractFeatures(texts.slice(start, start + BATCH_SIZE), { pooling: "mean", normalize: true });
  values.push(...vectors.data);
}
writeFileSync(outputPath, Float32Array.from(values));

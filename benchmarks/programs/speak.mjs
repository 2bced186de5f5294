// Synthesize speech with kokoro-js, without any reference to ortnorm.
//
// Usage: node speak.mjs MODEL_DIRECTORY TEXT OUTPUT_PATH

import { writeFileSync } from "node:fs";
import { KokoroTTS } from "kokoro-js";

const [modelDirectory, text, outputPath] = process.argv.slice(2);
const model = await KokoroTTS.from_pretrained(modelDirectory, { dtype: "fp32", device: "cpu" });
const { audio } = await model.generate(text);
writeFileSync(outputPath, audio);

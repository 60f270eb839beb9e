import { createRequire } from "node:module";

const [packages, mode, prompt] = process.argv.slice(2);
const require = createRequire(`${packages}/`);
const { generateText, jsonSchema, stepCountIs, streamText, tool } = require("ai");
const { openai } = require("@ai-sdk/openai");

const bash = tool({
  description: "Run a command.",
  inputSchema: jsonSchema({ type: "object", properties: { command: { type: "string" } }, required: ["command"] }),
  execute: async ({ command }) => `ran ${command}`,
});
const request = { model: openai("policy"), system: "Be brief.", prompt, tools: { bash }, stopWhen: stepCountIs(10) };
const result = mode === "stream" ? streamText(request) : await generateText(request);
console.log(await result.text);

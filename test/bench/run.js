// `npm run bench`. docs/performance.md describes the method.
import { writeFileSync } from 'node:fs';
import { Command, InvalidArgumentError, Option } from 'commander';
import { integer } from '#cli/flags.js';
import { SHAPES, shapedCheckpoint } from '../support/shaped-checkpoint.js';
import { adapterCost } from './adapters.js';
import { bystanderDelay } from './bystander.js';
import { deltaCost } from './delta.js';
import { draftGain } from './drafts.js';
import { exportMemory } from './export-memory.js';
import { gatewayCpu, tokenizingDelay } from './gateway-modes.js';
import { grammarCost } from './grammar-cost.js';
import { memoryUnderCap } from './memory.js';
import { footprint, growth, replayCost, samplingCost, throughput } from './model-modes.js';
import { outsideEngine } from './outside-engine.js';
import { plot } from './plot.js';
import { Results } from './results.js';
import { sessionCost } from './session-store.js';
import { uploadCost } from './upload.js';
import { weightUpdate } from './weight-update.js';
import { WORKLOADS } from './workloads.js';

function named(text, previous = []) {
  const [, name, value] = /^([^=]+)=(.*)$/s.exec(text) ?? [];
  if (!name) throw new InvalidArgumentError('Expected NAME=VALUE.');
  return [...previous, { name, value }];
}

const program = new Command('npm run bench --')
  .option('--model <id|folder>', 'the model that Tokenwire serves', 'HuggingFaceTB/SmolLM2-135M-Instruct')
  .addOption(new Option('--shape <name>', 'serve generated weights of this shape instead').choices(Object.keys(SHAPES)))
  .option('--rounds <count>', 'how often each contestant takes its turn', integer(1), 3)
  .option('--json <file>', 'also write every sample to this file')
  .option('--plot <file>', 'also draw the first table as SVG')
  .configureHelp({ showGlobalOptions: true });

function mode(name, description, measure, settings) {
  return program
    .command(name, settings)
    .description(description)
    .action(async (_, command) => {
      const options = command.optsWithGlobals();
      if (options.shape) options.model = shapedCheckpoint(options.shape);
      const results = new Results();
      await measure(options, results);
      console.log(`\n${results.toMarkdown()}`);
      if (options.json) writeFileSync(options.json, JSON.stringify(results, null, 2));
      if (options.plot) writeFileSync(options.plot, plot(results.tables[0]));
      process.exit();
    });
}

const tokenwire = new Option('--tokenwire <name=flags>', 'start Tokenwire with these flags; repeats').argParser(named);
const peer = new Option('--peer <name=url|command>', 'a running server, or a command that serves on $PORT; repeats')
  .argParser(named)
  .default([], 'none');
const workloads = new Option('--workloads <names...>')
  .choices(Object.keys(WORKLOADS))
  .default(['single', 'batch', 'rollout', 'agent', 'multi-turn']);

mode('throughput', 'output tokens/s and time to first token (the default)', throughput, { isDefault: true })
  .addOption(tokenwire)
  .addOption(peer)
  .option('--vllm <name=flags>', "start vLLM's CPU build on the same model, with these flags; repeats", named)
  .addOption(workloads)
  .option('--only <name=workloads>', 'give this contestant only these, with commas between; repeats', named, [])
  .option('--gaps', "also find each one's largest logprob gap to transformers in float32")
  .option('--no-tokenwire', 'measure only the peers')
  .option('--no-stream', 'ask for whole replies, which have no time to first token')
  .option('--no-session', 'leave out the model session alone, without gRPC or HTTP');
mode('sampling', 'what top_p, top_k and top-5 logprobs cost', samplingCost).addOption(tokenwire).addOption(peer);
mode('replay', 'what sampling masks, and on a mixture routed experts, cost on rollout', replayCost).addOption(
  tokenwire,
);
mode('drafts', 'a single request and a long-tailed step on real prompts, with drafts and without', draftGain);
mode('footprint', 'start to ready, and peak memory', footprint).addOption(tokenwire).addOption(peer);
mode('growth', 'time and memory at ten times the prompt, output, n and concurrency', growth).addOption(tokenwire);
const baseline = new Option('--baseline <main.js>', "another build's dist/cli/main.js, to take turns with this one");
mode('gateway', 'gateway CPU per token at 256 streams', gatewayCpu)
  .addOption(baseline)
  .option(
    '--shepherd <folder>',
    'a Python environment with smg and smg-grpc-proto, to measure Shepherd Model Gateway too',
  );
mode('tokenizing', 'how long a 100k-token prompt holds up other streams', tokenizingDelay);
mode('update', 'how long a weight update takes, beside a cold start', weightUpdate).addOption(baseline);
mode('delta', 'the bytes and seconds of a push after AdamW steps, by delta and whole', deltaCost);
mode('upload', "an upload's time and the gateway's memory, at one size and at ten times that", uploadCost);
mode('engine', 'throughput and updates through Tokenwire, beside the same vLLM alone', outsideEngine)
  .option('--dtype <type>', "the engine's precision", 'float32')
  .option('--compile', 'let vLLM compile the model, which takes minutes');
mode('adapters', 'what an adapter of rank 16 costs in rollouts, and to replace', adapterCost);
mode('bystander', 'what the heaviest requests do to a small stream and a probe', bystanderDelay).option(
  '--only <pattern>',
  'only the cases whose names match',
);
mode('memory', 'whether the gateway outlives the heaviest cases under a cap on its memory', memoryUnderCap)
  .option('--only <pattern>', 'only the cases whose names match')
  .option('--cap-mib <size>', 'the cap', integer(256), 1024)
  .option('--settle <seconds>', 'how long after a case its memory is read again', integer(0), 30)
  .option('--no-cgroup', 'where no cgroup can be made: limit only the heap, and compare the peak with the cap');
mode('sessions', 'exporting and listing 10,000 sessions on Redis', sessionCost);
mode('exports', 'memory while exporting very wide and very deep sessions', exportMemory);
mode('grammars', "a grammar's compile, masks and memory, and a bystander's delay", grammarCost);

await program.parseAsync();

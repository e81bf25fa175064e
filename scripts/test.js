// Runs tap with the given arguments in a clone that is set up.
import { spawnSync } from 'node:child_process';
import './setup.js';

const tap = (args, stdio) => spawnSync(process.execPath, ['node_modules/tap/dist/esm/run.mjs', ...args], { stdio });

// .taprc drops tap's module loaders. tap applies that by rebuilding itself, which takes effect from its next start.
const { default: root } = await import('tap');
if (/@tapjs\/(typescript|mock)/.test(root.pluginSignature)) tap(['build'], 'ignore');
process.exit(tap(process.argv.slice(2), 'inherit').status ?? 1);

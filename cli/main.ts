#!/usr/bin/env node
import { Command } from 'commander';

const program = new Command('tokenwire').description('An OpenAI-compatible rollout server with exact token IDs');

await program.parseAsync();

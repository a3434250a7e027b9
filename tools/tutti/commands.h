/* The subcommands. Each lives in the file of its name, and gets that name as argv[0]. */
#pragma once

int run_command(int argc, char **argv);
int env_command(int argc, char **argv);
int plan_command(int argc, char **argv);
int status_command(int argc, char **argv);
int doctor_command(int argc, char **argv);

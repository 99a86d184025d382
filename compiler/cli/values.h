/* The kinds of value that options take. Each comment gives the type of the field. */
#ifndef COMPILER_CLI_VALUES_H
#define COMPILER_CLI_VALUES_H

#include "compiler/cli/options.h"

flag_parser parse_switch;          /* bool */
flag_parser parse_path;            /* const char * */
flag_parser parse_target;          /* const char * */
flag_parser parse_setting;         /* setting_list */
flag_parser parse_sweep;           /* setting_list */
flag_parser parse_count;           /* struct optional_count */
flag_parser parse_real;            /* struct optional_real */
flag_parser parse_precision;       /* enum precision */
flag_parser parse_quantize;        /* struct weight_format */
flag_parser parse_tune;            /* struct optional_tune */
flag_parser parse_schedule;        /* struct optional_schedule */
flag_parser parse_names;           /* name_list */
flag_parser parse_disabled_passes; /* struct pass_set */
flag_parser parse_dumped_passes;   /* struct pass_set */
flag_parser parse_chosen_passes;   /* struct pass_set */

/* As --quantize spells the type. */
const char *quantize_name(enum dtype dtype);

#endif

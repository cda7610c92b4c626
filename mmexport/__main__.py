from mmexport.cli import main

main()

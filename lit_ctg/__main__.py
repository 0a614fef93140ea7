from lit_ctg.cli.main import main

if __name__ == "__main__":
    main()
